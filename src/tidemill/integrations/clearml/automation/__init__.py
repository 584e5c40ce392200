"""The classes of `clearml.automation` that autoscaler scripts build, under the same module names."""
