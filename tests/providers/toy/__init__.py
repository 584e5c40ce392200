"""A provider that lives wholly in the tests: a lab's named hosts, each of which is really a folder here.

Its capabilities are a mix that no real provider has. It is registered in the one way that any provider is.
"""

ENTRY = {"toy": __name__}
