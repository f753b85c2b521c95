"""One program's parameters: Gauss-Newton, gradient descent, NUTS and Jacobians."""
