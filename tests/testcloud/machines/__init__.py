"""Machines that boot: their containers, network, metadata and package servers."""
