//! A slow network in front of the API server. It delays bytes, so that handshakes cost their round trips too.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use anyhow::Result;

pub const ROUND_TRIP: Duration = Duration::from_millis(50);

/// Returns where it listens, which it does until the benchmark ends.
pub fn open(server: SocketAddr) -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    spawn(move || {
        for near in listener.incoming().flatten() {
            spawn(move || -> Result<()> {
                // For TCP's own handshake, which the kernel has answered at once.
                sleep(ROUND_TRIP);
                let far = TcpStream::connect(server)?;
                carry(near.try_clone()?, far.try_clone()?)?;
                carry(far, near)
            });
        }
    });
    Ok(address)
}

fn carry(mut from: TcpStream, mut to: TcpStream) -> Result<()> {
    to.set_nodelay(true)?;
    let (sender, on_the_way) = mpsc::channel();
    spawn(move || {
        let mut buffer = [0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            sender
                .send((Instant::now() + ROUND_TRIP / 2, buffer[..count].to_vec()))
                .ok();
        }
    });
    spawn(move || {
        for (due, bytes) in on_the_way {
            sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes).ok();
        }
        to.shutdown(Shutdown::Both)
    });
    Ok(())
}
