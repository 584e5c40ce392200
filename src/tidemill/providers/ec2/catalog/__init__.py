"""Instance types, their prices, and the offers that a pool makes of them."""
