from mpi4py import MPI

import fiar

world = MPI.COMM_WORLD
group = fiar.init(world.Split(color=world.rank // 4, key=world.rank))
