"""python -m monet_ds.cluster.shield ARGUMENTS: Python with SIGTERM and SIGUSR1 held back, in children too.

SLURM signals every process of a pre-empted step, and DeepSpeed's launcher would answer by killing its ranks
after 30 s. The training loop takes the signal when it is ready to save.
"""

import os
import signal
import sys

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
