import fiar

with fiar.AllReduce(fiar.init(device="cpu"), fiar.Demand(4096, 64), device="cpu") as ar:
    print(ar.routing_table)  # routes by order: all on host to 128 MiB
    print(ar.routing_table.routes()["norm"])  # [(134217728, 'host')]
    print(ar.route(8, 4096, "bfloat16", "fp8-group").backend)
