"""Support for changing the model: subclasses, auxiliary losses, interventions, and checks on changed code."""
