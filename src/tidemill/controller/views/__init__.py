"""Jobs, nodes and costs as the API shows them."""
