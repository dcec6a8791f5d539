"""anyshape explain"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from anyshape.cli import feeds, options
from anyshape.cli.reporting import print_json, say, warn
from anyshape.errors import Error, InputError

Stage = Annotated[
    str | None,
    Option(
        "--ir",
        metavar="STAGE",
        help="Print one stage: imported, a pass, fusion, kernels, host, llvm, assembly or triton.",
    ),
]


def explain(
    source: options.Source,
    files: options.InputFiles = None,
    sizes: options.Sizes = None,
    html: Annotated[Path | None, Option(help="Write one self-contained page instead.")] = None,
    stage: Stage = None,
    profile: Annotated[bool, Option(help="Run the model and time each kernel.")] = True,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    precision: options.Precision = "full",
    as_json: options.AsJson = False,
) -> None:
    """Show what a model was compiled to, and where its time and memory go."""
    from anyshape.api.entry import open_provider
    from anyshape.cli.explain import examination, page, report, stages, text
    from anyshape.compiler import Options

    if stage and html:
        raise Error("--ir prints one stage and --html writes a page: give one of them")
    options.check_output(html, source)
    wanted = feeds.parse_sizes(sizes)
    provider = open_provider(source, target, Options.of(None, False, precision=precision))
    call = feeds.prepare(files, provider, wanted, seed)
    if stage:
        listing = stages.listing_at(stage, examination.module_for(provider, call), provider)
        if as_json:
            print_json({"stage": stage, "ir": listing})
        else:
            say(listing)
        return
    found = None
    if profile and examination.can_profile(provider.backend):
        try:
            with call.advising():
                found = examination.profiled(provider, call, threads)
        except InputError as error:
            if not call.drawn:
                raise
            warn(f"there is no profile: {error}")
    explanation = report.explanation(source, target, found or examination.lowered(provider, call))
    if html:
        html.write_text(page.page_of(explanation), "utf-8")
    if as_json:
        print_json(explanation)
    elif html:
        say(f"Wrote {html}.")
    else:
        text.print_explanation(explanation)
