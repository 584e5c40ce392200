"""What must hold in every simulation, and the checks of it."""
