"""Python imports this as it starts, which is how Ray's workers get the devices."""

import simulation

simulation.wait_for_torch()
