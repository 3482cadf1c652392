"""The `wgmma` kernel, for Hopper: a TMA producer and consumer warpgroups."""
