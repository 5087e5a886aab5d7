//! The data path, which is the set of threads that proxy connections.
//!
//! Each thread has a runtime of its own. A Tokio socket is registered with the runtime on which it was made, whichever
//! task uses it. So all the sockets of a connection are moved to one thread, and no message waits for a second wake-up.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hookway_base::net::accept::Listener;
use socket2::{SockRef, Socket};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::runtime::Handle;

/// The runtimes that proxy connections. Each should have a single thread.
#[derive(Clone)]
pub struct DataPath {
    /// There is at least one. The first also accepts every connection, and makes its dial.
    runtimes: Arc<[Handle]>,
}

impl DataPath {
    /// Makes a data path whose listeners run on `first`.
    pub fn new(first: Handle, others: impl IntoIterator<Item = Handle>) -> Self {
        Self { runtimes: std::iter::once(first).chain(others).collect() }
    }

    /// The runtime of each thread.
    pub fn runtimes(&self) -> &[Handle] {
        &self.runtimes
    }

    pub(crate) fn listening_runtime(&self) -> &Handle {
        &self.runtimes[0]
    }

    /// Makes a balancer with counts of its own.
    pub(crate) fn balancer(&self) -> ThreadBalancer {
        let load = |runtime: &Handle| ThreadLoad { runtime: runtime.clone(), assigned: AtomicUsize::new(0) };
        ThreadBalancer { threads: self.runtimes.iter().map(load).collect() }
    }
}

/// One thread of the [`DataPath`].
#[derive(Clone)]
pub(crate) struct DataThread {
    index: usize,
    pub(crate) runtime: Handle,
}

impl DataThread {
    /// Whether this is the thread that accepts connections, so that they need not be moved to it.
    pub(crate) fn is_listening(&self) -> bool {
        self.index == 0
    }
}

/// Spreads one kind of work, such as tunnels, evenly over the threads. Clones share their counts.
#[derive(Clone)]
pub(crate) struct ThreadBalancer {
    threads: Arc<[ThreadLoad]>,
}

struct ThreadLoad {
    runtime: Handle,
    assigned: AtomicUsize,
}

impl ThreadBalancer {
    /// Chooses the thread that has the least.
    pub(crate) fn assign(&self) -> ThreadAssignment {
        let index = (0..self.threads.len()).min_by_key(|index| self.threads[*index].assigned.load(Relaxed));
        let index = index.unwrap_or_default();
        self.assign_to(DataThread { index, runtime: self.threads[index].runtime.clone() })
    }

    /// Counts work that is already tied to `thread`.
    pub(crate) fn assign_to(&self, thread: DataThread) -> ThreadAssignment {
        self.threads[thread.index].assigned.fetch_add(1, Relaxed);
        ThreadAssignment { balancer: self.clone(), thread }
    }

    /// A key by which threads sort in the order in which [`Self::assign`] prefers them.
    pub(crate) fn rank(&self, thread: &DataThread) -> (usize, usize) {
        (self.threads[thread.index].assigned.load(Relaxed), thread.index)
    }
}

/// Counts one piece of work for its thread, until it is dropped.
pub(crate) struct ThreadAssignment {
    balancer: ThreadBalancer,
    pub(crate) thread: DataThread,
}

impl Drop for ThreadAssignment {
    fn drop(&mut self) {
        self.balancer.threads[self.thread.index].assigned.fetch_sub(1, Relaxed);
    }
}

/// A listener that can be registered with another runtime.
pub(crate) trait MovableListener: Listener + Sized {
    fn move_to_current_runtime(self) -> io::Result<Self>;
}

impl MovableListener for TcpListener {
    fn move_to_current_runtime(self) -> io::Result<Self> {
        Self::from_std(self.into_std()?)
    }
}

impl MovableListener for UnixListener {
    fn move_to_current_runtime(self) -> io::Result<Self> {
        Self::from_std(self.into_std()?)
    }
}

/// A connection that can be registered with another runtime.
pub(crate) trait MovableSocket: Send + 'static {
    /// Moves the socket in place, because a TLS stream cannot be taken apart. After an error it works as before.
    fn move_to(&mut self, runtime: &Handle) -> io::Result<()>;
}

impl MovableSocket for TcpStream {
    fn move_to(&mut self, runtime: &Handle) -> io::Result<()> {
        *self = register_duplicate(SockRef::from(&*self), runtime, Self::from_std)?;
        Ok(())
    }
}

impl MovableSocket for UnixStream {
    fn move_to(&mut self, runtime: &Handle) -> io::Result<()> {
        *self = register_duplicate(SockRef::from(&*self), runtime, Self::from_std)?;
        Ok(())
    }
}

fn register_duplicate<Std: From<Socket>, T>(
    socket: SockRef<'_>,
    runtime: &Handle,
    register: fn(Std) -> io::Result<T>,
) -> io::Result<T> {
    let _entered = runtime.enter();
    register(socket.try_clone()?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_goes_to_the_thread_that_has_the_least() {
        let balancer = DataPath::new(Handle::current(), [Handle::current(), Handle::current()]).balancer();
        let mut assigned: Vec<_> = (0..4).map(|_| balancer.assign()).collect();
        assert_eq!(assigned.iter().map(|one| one.thread.index).collect::<Vec<_>>(), [0, 1, 2, 0]);
        assigned.remove(2);
        assert_eq!(balancer.assign().thread.index, 2);
    }
}
