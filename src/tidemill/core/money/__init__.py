"""The ledger and the budgets."""
