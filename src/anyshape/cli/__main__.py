from anyshape.cli import main

main()
