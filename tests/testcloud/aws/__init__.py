"""AWS's API: the calls that the test cloud answers, and the records behind them."""
