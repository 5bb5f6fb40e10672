"""The basic operations: moving, ending a step, seeding, printing, and the collectives."""
