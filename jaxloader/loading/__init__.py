"""From a step to its rows, through Grain, onto the devices."""
