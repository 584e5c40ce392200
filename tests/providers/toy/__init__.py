"""A provider that lives wholly in the tests: a lab's named hosts, each of which is really a folder here.

Its capabilities are a mix that no real provider has. It is registered in the one way that any provider is.
"""

# With this variable set, its hosts count as rented.
RENTED_VARIABLE = "TIDEMILL_TEST_TOY_IS_RENTED"
ENTRY = {"toy": __name__}
