//! The private network: one loopback device that owns every pod address, and relays from the outside.

use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

/// The address of the API server and of every Node. EndpointSlices refuse loopback addresses, so the device gets this
/// one with a /16, which makes all of that range local.
pub const HOST: Ipv4Addr = Ipv4Addr::new(10, 244, 0, 1);

/// The next address from 10.244.1.0 to 10.244.254.255, starting over after the last.
pub fn pod_address() -> Ipv4Addr {
    static GIVEN: AtomicU32 = AtomicU32::new(1);
    let index = GIVEN.fetch_add(1, Ordering::Relaxed) % (254 * 256);
    Ipv4Addr::from_bits((HOST.to_bits() & 0xffff_0000) + 256 + index)
}

/// The index of `lo`.
const DEVICE: [u8; 4] = 1u32.to_ne_bytes();

/// Does `ip link set lo up`, since small systems lack `ip`. The layouts are those of rtnetlink(7).
pub fn raise_loopback() -> io::Result<()> {
    const RTM_NEWLINK: u16 = 16;
    let up = 1u32.to_ne_bytes();
    netlink(RTM_NEWLINK, &[[0; 4], DEVICE, up, up].concat())
}

/// Does `ip address add 10.244.0.1/16 dev lo`.
pub fn own_pod_addresses() -> io::Result<()> {
    const RTM_NEWADDR: u16 = 20;
    const AF_INET: u8 = 2;
    const IFA_LOCAL: u16 = 2;
    let attribute = [8u16.to_ne_bytes(), IFA_LOCAL.to_ne_bytes()].concat();
    netlink(
        RTM_NEWADDR,
        &[
            &[AF_INET, 16, 0, 0],
            &DEVICE,
            &attribute[..],
            &HOST.octets(),
        ]
        .concat(),
    )
}

fn netlink(kind: u16, body: &[u8]) -> io::Result<()> {
    const HEADER: usize = 16;
    const REQUEST_AND_ACK: u16 = 1 | 4;
    let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    let length = ((HEADER + body.len()) as u32).to_ne_bytes();
    let message = [
        &length[..],
        &kind.to_ne_bytes(),
        &REQUEST_AND_ACK.to_ne_bytes(),
        &[0; 8],
        body,
    ]
    .concat();
    net::send(&socket, &message, SendFlags::empty())?;
    let mut ack = [0; 256];
    net::recv(&socket, &mut ack, RecvFlags::empty())?;
    match i32::from_ne_bytes(std::array::from_fn(|index| ack[HEADER + index])) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}

/// Relays each connection to `to`, until the listener is shut down.
pub fn forward(listener: TcpListener, to: SocketAddr) {
    thread::spawn(move || {
        while let Ok((outer, _)) = listener.accept() {
            thread::spawn(move || relay(&outer, &TcpStream::connect(to)?));
        }
    });
}

fn relay(outer: &TcpStream, inner: &TcpStream) -> io::Result<()> {
    outer.set_nodelay(true)?;
    inner.set_nodelay(true)?;
    let pump = |mut from: &TcpStream, mut to: &TcpStream| {
        let how = if io::copy(&mut from, &mut to).is_ok() {
            Shutdown::Write
        } else {
            Shutdown::Both
        };
        let _ = to.shutdown(how);
    };
    thread::scope(|scope| {
        scope.spawn(|| pump(outer, inner));
        pump(inner, outer);
    });
    Ok(())
}
