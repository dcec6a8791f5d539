"""What differs between operating systems: cores, memory, clocks, files, forks and C libraries."""
