from fiar.capacity import Demand, MnnvlLayout, Router, plan_workspace

plan = plan_workspace(MnnvlLayout(8), [Demand(7168, 256)], max_workspace_bytes=2 << 20)
assert plan.capped and plan.capacity.usable_tokens(7168, "bf16") == 24
assert Router(plan.capacity).route(56, 7168, "bf16").chunks == 3
