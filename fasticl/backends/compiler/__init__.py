"""Compiles an ordinary `nn.Module` to C++ for the `cpu` backend.

The generated program computes one sequence. Each of its numbers is a SIMD vector whose lanes hold different sequences
of the batch, so every op is a plain loop with fixed sizes, and is vectorised whatever those sizes are.

Read `values` and `statements` first: they define the program that every stage reads and rewrites. `build` is the entry
point. The stages run in this order, and docs/compiler.md follows an example through them:

    trace      records the module's ops as statements, with `recorder`, `ops`, `scalars` and `exact`
    share      computes a prefix once for the prompts that share it, with `dependence`
    narrow     removes the work that the loss does not depend on
    fuse       replaces stored intermediate values by expressions
    gradient   adds the backward pass
    merge      joins the per-token gradients of a recurrence's weights
    pair       fills both halves of a vector when the batch fills only one
    plan       runs the five stages above, and lays out the memory, with `layout`
    emit       writes the C++, with `loops` and `attention`
"""
