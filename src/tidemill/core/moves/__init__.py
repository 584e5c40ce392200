"""Stopping a resumable job so that it goes on elsewhere, or later."""
