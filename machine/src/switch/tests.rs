use std::io::{Read, Write};
use std::time::Instant;

use super::*;

const ALL: u8 = 0xff;

fn stations<const N: usize>(vlans: [u16; N]) -> (Switch, [UnixStream; N]) {
    let switch = Switch::default();
    let ports = std::array::from_fn(|station| switch.plug(station, 0, vlans[station]).unwrap());
    (switch, ports)
}

fn write(mut port: &UnixStream, frame: &[u8]) {
    port.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat()).unwrap();
}

fn send(port: &UnixStream, to: u8, from: u8, payload: u8) {
    write(port, &[&[to; 6][..], &[from; 6], &[payload]].concat());
}

/// A tagged UDP broadcast frame from 10.0.0.`from` to port 53 of 10.0.0.`to`.
fn datagram(from: u8, to: u8, payload: u8) -> Vec<u8> {
    let ip = [0x45, 0, 0, 29, 0, 0, 0, 0, 64, 17, 0, 0, 10, 0, 0, from, 10, 0, 0, to];
    [&[ALL; 6][..], &[2; 6], &[0x81, 0, 0, 7, 8, 0], &ip, &[4, 0, 0, 53, 0, 9, 0, 0, payload]]
        .concat()
}

fn receive(mut port: &UnixStream) -> u8 {
    *Frame::read(&mut port).unwrap().bytes().last().unwrap()
}

#[test]
fn frames_go_only_where_they_belong() {
    let (_switch, [a, b, c, far, near_far]) = stations([1, 1, 1, 2, 2]);
    send(&a, ALL, 2, 1);
    assert_eq!([receive(&b), receive(&c)], [1, 1]);
    // The switch has learned where 2 is, so c gets only the broadcast that follows.
    send(&b, 2, 4, 2);
    send(&b, ALL, 4, 3);
    assert_eq!([receive(&a), receive(&a), receive(&c)], [2, 3, 3]);
    send(&near_far, 2, 6, 4);
    assert_eq!(receive(&far), 4);
}

#[test]
fn a_runt_frame_is_dropped() {
    let (_switch, [a, b]) = stations([1, 1]);
    write(&a, &[9]);
    send(&a, ALL, 2, 1);
    assert_eq!(receive(&b), 1);
}

#[test]
fn a_cut_acts_one_way_and_leaves_others_alone() {
    let (switch, [a, b, c]) = stations([1, 1, 1]);
    switch.add_fault(0, 1, Fault::Cut);
    send(&a, ALL, 2, 1);
    assert_eq!(receive(&c), 1);
    send(&b, ALL, 4, 2);
    assert_eq!(receive(&a), 2);
    switch.heal();
    send(&a, ALL, 2, 3);
    assert_eq!(receive(&b), 3);
}

#[test]
fn a_cut_holds_across_a_router() {
    let (switch, [a, router]) = stations([1, 1]);
    [(1, 0), (9, 2)]
        .iter()
        .for_each(|&(last, owner)| switch.assign([10, 0, 0, last].into(), owner));
    [(0, 2), (2, 0)].iter().for_each(|&(from, to)| switch.add_fault(from, to, Fault::Cut));
    [datagram(1, 9, 1), datagram(1, 8, 2)].iter().for_each(|frame| write(&a, frame));
    [datagram(9, 1, 3), datagram(8, 1, 4)].iter().for_each(|frame| write(&router, frame));
    assert_eq!([receive(&router), receive(&a)], [2, 4]);
}

#[test]
fn delays_add_up_and_reorder_nothing() {
    let (switch, [a, b]) = stations([1, 1]);
    let [time, jitter] = [30, 20].map(Duration::from_millis);
    (0..2).for_each(|_| switch.add_fault(0, 1, Fault::Delay { time, jitter }));
    let start = Instant::now();
    (0..50).for_each(|payload| send(&a, ALL, 2, payload));
    assert!((0..50).all(|payload| receive(&b) == payload));
    assert!(start.elapsed() >= 2 * time);
}

const HOUR: Fault = Fault::Delay { time: Duration::from_secs(3600), jitter: Duration::ZERO };

/// Gives 10.0.0.1 to station 0, and 10.0.0.9 to station 2, which lies beyond the router.
fn with_router() -> (Switch, [UnixStream; 2]) {
    let (switch, ports) = stations([1, 1]);
    switch.assign([10, 0, 0, 1].into(), 0);
    switch.assign([10, 0, 0, 9].into(), 2);
    (switch, ports)
}

#[test]
fn after_healing_a_frame_neither_overtakes_delayed_frames_nor_waits_for_them() {
    let (switch, [a, b]) = stations([1, 1]);
    switch.add_fault(0, 1, HOUR);
    send(&a, ALL, 2, 1);
    send(&a, ALL, 2, 2);
    switch.drain(None).unwrap();
    switch.heal();
    switch.hold(&[0, 1]);
    let (copy, [copy_a, copy_b]) = stations([1, 1]);
    copy.restore(switch.save().unwrap());
    for (switch, a, b) in [(switch, a, b), (copy, copy_a, copy_b)] {
        switch.release(&[0, 1]);
        send(&a, ALL, 2, 3);
        assert_eq!([(); 3].map(|()| receive(&b)), [1, 2, 3]);
    }
}

#[test]
fn jitter_that_cancels_the_delay_reorders_nothing() {
    let (switch, [a, b]) = stations([1, 1]);
    switch.add_fault(
        0,
        1,
        Fault::Delay { time: Duration::ZERO, jitter: Duration::from_millis(50) },
    );
    for payload in 0..50 {
        send(&a, ALL, 2, payload);
    }
    assert!((0..50).all(|payload| receive(&b) == payload));
}

#[test]
fn a_delay_across_a_router_holds_up_no_other_traffic() {
    let (switch, [a, router]) = with_router();
    switch.add_fault(0, 2, HOUR);
    write(&a, &datagram(1, 9, 1));
    write(&a, &datagram(1, 8, 2));
    assert_eq!(receive(&router), 2);
}

#[test]
fn faults_count_on_the_last_hop_only_behind_nat() {
    let (switch, [a, router]) = with_router();
    let far = switch.plug(2, 0, 2).unwrap();
    let routers_far_side = switch.plug(1, 1, 2).unwrap();
    // The first hop of this packet shows both ends, so its last hop adds no fault.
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
fn the_switch_is_not_saved_while_a_station_has_not_read_its_frames() {
    let (switch, [a, mut b]) = stations([1, 1]);
    send(&a, ALL, 2, 1);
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
    (0..2).for_each(|_| faults.add(0, 1, Fault::Loss(0.5)));
    let passed = (0..10_000).filter_map(|_| faults.pass(0, 1)).count();
    assert!((2300..2700).contains(&passed), "{passed}");
    assert_eq!(faults.pass(1, 0), Some(Duration::ZERO));
}

#[test]
fn a_delivered_packet_is_found_once() {
    let (switch, [a, b]) = stations([1, 1]);
    write(&a, &datagram(1, 2, 1));
    receive(&b);
    let take =
        |from, port| switch.take_packet(&Filter { from: Some(from), port, ..Filter::default() });
    assert_eq!([take(1, None), take(0, Some(54))], [None, None]);
    assert_eq!(
        take(0, Some(53)).map(|(_, to, packet)| (to, packet.ports)),
        Some((1, Some((1024, 53))))
    );
    assert_eq!(take(0, Some(53)), None);
}

#[test]
fn a_copy_has_the_frames_in_flight_and_the_faults() {
    let (switch, [a, b, _c]) = stations([1, 1, 1]);
    switch.add_fault(0, 2, Fault::Cut);
    switch.hold(&[0, 1, 2]);
    (1..=3).for_each(|payload| send(&a, ALL, 2, payload));
    let (copy, [copy_a, copy_b, copy_c]) = stations([1, 1, 1]);
    copy.restore(switch.save().unwrap());
    [switch, copy].iter().for_each(|it| it.release(&[0, 1, 2]));
    send(&copy_a, ALL, 2, 4);
    assert_eq!([(); 4].map(|()| receive(&copy_b)), [1, 2, 3, 4]);
    send(&copy_b, ALL, 4, 5);
    assert_eq!(receive(&copy_c), 5);
    send(&a, ALL, 2, 6);
    assert_eq!([(); 4].map(|()| receive(&b)), [1, 2, 3, 6]);
}

#[test]
fn a_secluded_station_hears_nothing_until_it_speaks() {
    let (switch, [a, b, c]) = stations([1, 1, 1]);
    [0, 2].into_iter().for_each(|station| switch.seclude(station));
    let mut igmp = datagram(3, 1, 9);
    igmp[27] = 2;
    write(&c, &igmp);
    send(&b, ALL, 4, 1);
    switch.drain(None).unwrap();
    send(&a, ALL, 2, 2);
    assert_eq!(receive(&b), 2);
    assert_eq!([switch.admit(0), switch.admit(2)], [false, true]);
    send(&b, ALL, 4, 3);
    assert_eq!([receive(&a), receive(&c)], [3, 3]);
}
