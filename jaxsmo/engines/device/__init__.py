"""The device engine: the whole decomposition as JAX programs that need nothing from the host.

    stretches.Run.advance        the host starts a stretch, which is a limited number of rounds
      decomposition.descend      a round: `working_set.choose`, `blocks.solve_blocks`, `product`
      verification.verify        undoes the shrinking, checks in float64, and gives the verdicts

`supply` puts the rows or the stored matrix on the device, as one of the `values`. `state` is what
the rounds carry, at times with a `cache`; its `scores` are Kβ, so that the errors are the target
less those. `layout` and `target` fix the shapes and the inner loop for the hardware, and `launch`
is that loop in Pallas.
"""
