"""The linear solver, which works on the weights θ and takes no pair steps.

It is the proximal point method on the dual, also known as the augmented Lagrangian method. With
errors e = target − Aθ, a proximal centre β₀ (the anchor) and a smoothing width h, a stage minimises

    ½ θᵀ diag(penalty) θ + Σ  max over β in the box of  βe − h (β − β₀)² / 2C

by nonlinear conjugate gradients or Newton's method. The best β is β₀ + Ce / h, clipped to the box:
a ramp in e, whose slope C / h is its stiffness. That β is the next stage's anchor.

Read `primal` (for `LinearSVC` and `LinearSVR`) or `dual` (for the kernel models), and then
`driver`, `stages`, `objective` and `piecewise`.
"""
