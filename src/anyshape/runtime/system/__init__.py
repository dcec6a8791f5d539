"""What differs between operating systems: cores, memory, clocks, cgroups and forks."""
