"""Which market, region and zone a job gets, when it waits for spot, and when it goes back there."""
