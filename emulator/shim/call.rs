//! The numbers of system calls.

/// Which column of the table below is ours. The last is that of the newer architectures.
const COLUMN: usize = match () {
    _ if cfg!(target_arch = "x86_64") => 0,
    _ if cfg!(target_arch = "x86") => 1,
    _ if cfg!(target_arch = "arm") => 2,
    _ if cfg!(target_arch = "powerpc64") => 3,
    _ if cfg!(target_arch = "s390x") => 4,
    _ => 5,
};

macro_rules! calls {
    ($($name:ident = $numbers:expr;)*) => { $(pub(crate) const $name: isize = $numbers[COLUMN];)* };
}

// On s390x, `mmap` takes its arguments in memory, so it is left out.
calls! {
    FUTEX = [202, 240, 240, 221, 238, 98];
    GETTID = [186, 224, 224, 207, 236, 178];
    PROCESS_VM_READV = [310, 347, 376, 351, 340, 270];
    PROCESS_VM_WRITEV = [311, 348, 377, 352, 341, 271];
    MMAP = [9, 192, 192, 90, -1, 222];
    MUNMAP = [11, 91, 91, 91, 91, 215];
    MREMAP = [25, 163, 163, 163, 163, 216];
    MADVISE = [28, 219, 220, 205, 219, 233];
    BRK = [12, 45, 45, 45, 45, 214];
    SHMAT = [30, 397, 305, 397, 397, 196];
    SHMDT = [67, 398, 306, 398, 398, 197];
    CLOSE = [3, 6, 6, 6, 6, 57];
    CLOSE_RANGE = [436; 6];
}
