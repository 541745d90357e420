"""The geometry behind the generated objects and the procedural shapes."""
