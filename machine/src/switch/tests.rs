//! Tests of the switch, in which plain sockets stand in for machines.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use super::*;

/// The byte that the broadcast MAC address consists of.
const BROADCAST: u8 = 0xff;

/// Creates a switch with one machine on each of these VLANs, and returns each machine's socket.
fn switch_with_machines<const N: usize>(vlans: [u16; N]) -> (Switch, [UnixStream; N]) {
    let switch = Switch::default();
    let ports =
        std::array::from_fn(|machine_id| switch.plug(machine_id, 0, vlans[machine_id]).unwrap());
    (switch, ports)
}

fn write(mut port: &UnixStream, frame: &[u8]) {
    port.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat()).unwrap();
}

/// Sends a frame whose MAC addresses repeat the bytes `to` and `from`, with a payload of one byte.
fn send(port: &UnixStream, to: u8, from: u8, payload: u8) {
    write(port, &[&[to; 6][..], &[from; 6], &[payload]].concat());
}

/// A tagged UDP broadcast frame from 10.0.0.`from` to port 53 of 10.0.0.`to`.
fn datagram(from: u8, to: u8, payload: u8) -> Vec<u8> {
    let ip = [0x45, 0, 0, 29, 0, 0, 0, 0, 64, 17, 0, 0, 10, 0, 0, from, 10, 0, 0, to];
    [&[BROADCAST; 6][..], &[2; 6], &[0x81, 0, 0, 7, 8, 0], &ip, &[4, 0, 0, 53, 0, 9, 0, 0, payload]]
        .concat()
}

/// Waits for a frame, and returns its last byte.
fn receive(mut port: &UnixStream) -> u8 {
    *Frame::read(&mut port).unwrap().bytes().last().unwrap()
}

#[test]
fn frames_reach_only_their_vlan_and_learned_port() {
    let (_switch, [a, b, c, far, near_far]) = switch_with_machines([1, 1, 1, 2, 2]);
    send(&a, BROADCAST, 2, 1);
    assert_eq!([receive(&b), receive(&c)], [1, 1]);
    // The switch has learned the port of address 2, so `c` gets only the broadcast that follows.
    send(&b, 2, 4, 2);
    send(&b, BROADCAST, 4, 3);
    assert_eq!([receive(&a), receive(&a), receive(&c)], [2, 3, 3]);
    send(&near_far, 2, 6, 4);
    assert_eq!(receive(&far), 4);
}

#[test]
fn a_runt_frame_is_dropped() {
    let (_switch, [a, b]) = switch_with_machines([1, 1]);
    write(&a, &[9]);
    send(&a, BROADCAST, 2, 1);
    assert_eq!(receive(&b), 1);
}

#[test]
fn a_cut_acts_one_way_and_leaves_others_alone() {
    let (switch, [a, b, c]) = switch_with_machines([1, 1, 1]);
    switch.add_fault(0, 1, Fault::Cut);
    send(&a, BROADCAST, 2, 1);
    assert_eq!(receive(&c), 1);
    send(&b, BROADCAST, 4, 2);
    assert_eq!(receive(&a), 2);
    switch.heal();
    send(&a, BROADCAST, 2, 3);
    assert_eq!(receive(&b), 3);
}

#[test]
fn a_cut_holds_across_a_router() {
    let (switch, [a, router]) = switch_with_machines([1, 1]);
    switch.assign([10, 0, 0, 1].into(), 0);
    switch.assign([10, 0, 0, 9].into(), 2);
    switch.add_fault(0, 2, Fault::Cut);
    switch.add_fault(2, 0, Fault::Cut);
    write(&a, &datagram(1, 9, 1));
    write(&a, &datagram(1, 8, 2));
    write(&router, &datagram(9, 1, 3));
    write(&router, &datagram(8, 1, 4));
    assert_eq!([receive(&router), receive(&a)], [2, 4]);
}

#[test]
fn delays_add_up_and_reorder_nothing() {
    let (switch, [a, b]) = switch_with_machines([1, 1]);
    let [time, jitter] = [30, 20].map(Duration::from_millis);
    for _ in 0..2 {
        switch.add_fault(0, 1, Fault::Delay { time, jitter });
    }
    let start = Instant::now();
    for payload in 0..50 {
        send(&a, BROADCAST, 2, payload);
    }
    assert!((0..50).all(|payload| receive(&b) == payload));
    assert!(start.elapsed() >= 2 * time);
}

const ONE_HOUR_DELAY: Fault =
    Fault::Delay { time: Duration::from_secs(3600), jitter: Duration::ZERO };

/// Creates a switch on which machine 0 has 10.0.0.1, and machine 1 is a router. Machine 2 has
/// 10.0.0.9, and lies beyond the router.
fn with_router() -> (Switch, [UnixStream; 2]) {
    let (switch, ports) = switch_with_machines([1, 1]);
    switch.assign([10, 0, 0, 1].into(), 0);
    switch.assign([10, 0, 0, 9].into(), 2);
    (switch, ports)
}

#[test]
fn after_healing_a_frame_neither_overtakes_delayed_frames_nor_waits_for_them() {
    let (switch, [a, b]) = switch_with_machines([1, 1]);
    switch.add_fault(0, 1, ONE_HOUR_DELAY);
    send(&a, BROADCAST, 2, 1);
    send(&a, BROADCAST, 2, 2);
    switch.drain(None).unwrap();
    switch.heal();
    switch.hold(&[0, 1]);
    let (copy, [copy_a, copy_b]) = switch_with_machines([1, 1]);
    copy.restore(switch.save().unwrap());
    for (switch, a, b) in [(switch, a, b), (copy, copy_a, copy_b)] {
        switch.release(&[0, 1]);
        send(&a, BROADCAST, 2, 3);
        assert_eq!([(); 3].map(|()| receive(&b)), [1, 2, 3]);
    }
}

#[test]
fn jitter_that_cancels_the_delay_reorders_nothing() {
    let (switch, [a, b]) = switch_with_machines([1, 1]);
    switch.add_fault(
        0,
        1,
        Fault::Delay { time: Duration::ZERO, jitter: Duration::from_millis(50) },
    );
    for payload in 0..50 {
        send(&a, BROADCAST, 2, payload);
    }
    assert!((0..50).all(|payload| receive(&b) == payload));
}

#[test]
fn a_delay_across_a_router_holds_up_no_other_traffic() {
    let (switch, [a, router]) = with_router();
    switch.add_fault(0, 2, ONE_HOUR_DELAY);
    write(&a, &datagram(1, 9, 1));
    write(&a, &datagram(1, 8, 2));
    assert_eq!(receive(&router), 2);
}

#[test]
fn faults_count_on_the_last_hop_only_behind_nat() {
    let (switch, [a, router]) = with_router();
    let far = switch.plug(2, 0, 2).unwrap();
    let routers_far_side = switch.plug(1, 1, 2).unwrap();
    // On its first hop, this packet has the addresses of both machines, so its last hop adds no
    // fault.
    write(&far, &datagram(9, 1, 1));
    assert_eq!(receive(&routers_far_side), 1);
    switch.add_fault(2, 0, Fault::Loss(1.0));
    let mut translated = datagram(9, 1, 2);
    translated[41] = 54;
    write(&router, &translated);
    write(&router, &datagram(9, 1, 1));
    assert_eq!(receive(&a), 1);
}

#[test]
fn saving_fails_while_a_machine_has_unread_frames() {
    let (switch, [a, mut b]) = switch_with_machines([1, 1]);
    send(&a, BROADCAST, 2, 1);
    b.read_exact(&mut [0]).unwrap();
    switch.hold(&[0, 1]);
    assert_eq!(switch.save().err(), Some(InFlight::To(1)));
    switch.release(&[0, 1]);
    b.read_exact(&mut [0; 16]).unwrap();
    switch.hold(&[0, 1]);
    assert!(switch.save().is_ok());
}

#[test]
fn losses_add_up() {
    let mut faults = Faults::default();
    for _ in 0..2 {
        faults.add(0, 1, Fault::Loss(0.5));
    }
    let passed = (0..10_000).filter_map(|_| faults.pass(0, 1)).count();
    assert!((2300..2700).contains(&passed), "{passed}");
    assert_eq!(faults.pass(1, 0), Some(Duration::ZERO));
}

#[test]
fn only_a_packet_with_new_headers_is_announced() {
    let (switch, [a, _b]) = switch_with_machines([1, 1]);
    let (sender, announcements) = std::sync::mpsc::channel();
    switch.on_new_packet(move || sender.send(()).unwrap());
    for to in [2, 2, 3] {
        write(&a, &datagram(1, to, 0));
    }
    switch.drain(None).unwrap();
    assert_eq!(announcements.try_iter().count(), 2);
}

#[test]
fn a_delivered_packet_is_found_once() {
    let (switch, [a, b]) = switch_with_machines([1, 1]);
    write(&a, &datagram(1, 2, 1));
    receive(&b);
    let take = |from, port| {
        switch.take_packet(&PacketFilter { from: Some(from), port, ..PacketFilter::default() })
    };
    assert_eq!([take(1, None), take(0, Some(54))], [None, None]);
    assert_eq!(
        take(0, Some(53)).map(|(_, to, packet)| (to, packet.ports)),
        Some((1, Some((1024, 53))))
    );
    assert_eq!(take(0, Some(53)), None);
}

#[test]
fn a_restored_switch_has_the_queued_frames_and_the_faults() {
    let (switch, [a, b, _c]) = switch_with_machines([1, 1, 1]);
    switch.add_fault(0, 2, Fault::Cut);
    switch.hold(&[0, 1, 2]);
    for payload in 1..=3 {
        send(&a, BROADCAST, 2, payload);
    }
    let (copy, [copy_a, copy_b, copy_c]) = switch_with_machines([1, 1, 1]);
    copy.restore(switch.save().unwrap());
    switch.release(&[0, 1, 2]);
    copy.release(&[0, 1, 2]);
    send(&copy_a, BROADCAST, 2, 4);
    assert_eq!([(); 4].map(|()| receive(&copy_b)), [1, 2, 3, 4]);
    send(&copy_b, BROADCAST, 4, 5);
    assert_eq!(receive(&copy_c), 5);
    send(&a, BROADCAST, 2, 6);
    assert_eq!([(); 4].map(|()| receive(&b)), [1, 2, 3, 6]);
}

#[test]
fn an_isolated_machine_receives_nothing_until_it_sends() {
    let (switch, [a, b, c]) = switch_with_machines([1, 1, 1]);
    switch.isolate_during_boot(0);
    switch.isolate_during_boot(2);
    let mut igmp = datagram(3, 1, 9);
    igmp[27] = 2;
    write(&c, &igmp);
    send(&b, BROADCAST, 4, 1);
    switch.drain(None).unwrap();
    send(&a, BROADCAST, 2, 2);
    assert_eq!(receive(&b), 2);
    assert_eq!([switch.end_isolation(0), switch.end_isolation(2)], [false, true]);
    send(&b, BROADCAST, 4, 3);
    assert_eq!([receive(&a), receive(&c)], [3, 3]);
}
