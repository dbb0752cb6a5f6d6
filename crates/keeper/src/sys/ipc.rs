//! System V shared memory, semaphores and message queues.

use nix::errno::Errno;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Memory,
    Semaphores,
    Queue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Object {
    pub kind: Kind,
    pub id: i32,
}

/// The arguments of `shmget`, `semget` or `msgget`. The last has no size.
#[derive(Clone, Copy)]
pub struct Request {
    pub kind: Kind,
    pub key: i32,
    pub size: u64,
    pub flags: i32,
}

impl Request {
    pub fn get(self) -> nix::Result<Object> {
        // SAFETY: these calls take only integers.
        let id = unsafe {
            match self.kind {
                Kind::Memory => libc::shmget(self.key, self.size as usize, self.flags),
                Kind::Semaphores => libc::semget(self.key, self.size as i32, self.flags),
                Kind::Queue => libc::msgget(self.key, self.flags),
            }
        };
        Errno::result(id).map(|id| Object { kind: self.kind, id })
    }
}

impl Object {
    pub fn exists(self) -> bool {
        // With nowhere to put the status, the kernel still looks the object up first.
        !matches!(self.control(libc::IPC_STAT), Err(Errno::EINVAL | Errno::EIDRM))
    }

    pub fn remove(self) -> nix::Result<()> {
        self.control(libc::IPC_RMID)
    }

    fn control(self, command: i32) -> nix::Result<()> {
        let nowhere = std::ptr::null_mut::<u8>();
        // SAFETY: the kernel answers `EFAULT` rather than write to a null pointer.
        let done = unsafe {
            match self.kind {
                Kind::Memory => libc::syscall(libc::SYS_shmctl, self.id, command, nowhere),
                Kind::Semaphores => libc::syscall(libc::SYS_semctl, self.id, 0, command, nowhere),
                Kind::Queue => libc::syscall(libc::SYS_msgctl, self.id, command, nowhere),
            }
        };
        Errno::result(done).map(drop)
    }
}
