"""SMO itself, in plain JAX: choose a pair, move it, and repeat.

With errors e = target − Kβ, the whole algorithm is

    while max(e where β can rise) − min(e where β can fall) > tol:    inner.descend
        i = the variable that most needs to rise                      selection.violations
        j = the partner with which the objective falls most           selection.gains
        t = (eᵢ − eⱼ) / (Kᵢᵢ + Kⱼⱼ − 2 Kᵢⱼ), clipped to the box       update.move_pair
        βᵢ += t;  βⱼ −= t;  e −= t (Kᵢ − Kⱼ)                          update.take_step

Read `update`, `selection` and then `inner`, whose `step` is the body of that loop. `extrapolation`
speeds the loop up on ill-conditioned problems, and `rules` has other ways to choose a pair, which
run on the host. `loops` lets the same code run on vectors that are stored in different ways. On a
first reading, take

    window(v)                  as  v          vectors.read(v, i)       as  v[i]
    vectors.reduce("min", f)   as  f().min()  vectors.put(v, i, x)     as  v.at[i].set(x)
    vectors.fill(v, f)         as  f(v)       vectors.once(*scalars)   as  the same scalars
    matrix.row(cache, i)       as  K[i]       matrix.fetch(cache, i)   as  nothing
"""
