//! The calls of `net`.

use std::time::Duration;

use serde_json::{Value, json};
use store_machine::{Fault, Filter, Station};

use super::{Answer, Call, Raised};

const PROTOCOLS: [(&str, &[u8]); 4] =
    [("tcp", &[6]), ("udp", &[17]), ("icmp", &[1, 58]), ("sctp", &[132])];
const DELAY_LIMIT_MS: f64 = 3_600_000.0;

pub(super) fn answer(call: &Call<'_>) -> Answer {
    match call.method {
        "partition" => add(call, Fault::Cut, true, ""),
        "cut" => add(call, Fault::Cut, false, ""),
        "delay" => {
            let [ms, jitter_ms] =
                ["ms", "jitter_ms"].map(|name| number(call, name, DELAY_LIMIT_MS));
            let (ms, jitter_ms) = (ms?, jitter_ms?);
            let [time, jitter] = [ms, jitter_ms].map(|ms| Duration::from_secs_f64(ms / 1000.0));
            add(call, Fault::Delay { time, jitter }, true, &format!(": {ms} ± {jitter_ms} ms"))
        }
        "loss" => {
            let share = number(call, "share", 1.0)?;
            add(call, Fault::Loss(share), true, &format!(": {share}"))
        }
        "heal" | "capture" => call.step("", "", || {
            if call.method == "heal" {
                call.network.switch.heal()
            } else {
                call.network.capture()
            }
            Ok(Value::Null)
        }),
        "wait_for_packet" => wait_for_packet(call),
        _ => call.unknown(),
    }
}

/// Puts a fault on the way from each group of machines to each later one.
fn add(call: &Call<'_>, fault: Fault, both_ways: bool, detail: &str) -> Answer {
    let groups: Vec<Vec<String>> = call.param("groups")?;
    let mut members: Vec<(usize, Station)> = Vec::new();
    for (group, name) in
        groups.iter().enumerate().flat_map(|(n, it)| it.iter().map(move |it| (n, it)))
    {
        let station = call.node(name)?.station;
        match members.iter().find(|(_, known)| *known == station) {
            Some((other, _)) if *other == group => {}
            Some(_) => {
                return Err(Raised::Machine(format!(
                    "{name} is on both sides of a {}",
                    call.method
                )));
            }
            None => members.push((group, station)),
        }
    }
    let sides: Vec<_> = groups.iter().map(|group| group.join(", ")).collect();
    call.step("", &(sides.join(if both_ways { " | " } else { " → " }) + detail), || {
        for (from, to) in members.iter().flat_map(|a| members.iter().map(move |b| (a, b))) {
            if from.0 < to.0 || (both_ways && from.0 > to.0) {
                call.network.switch.add_fault(from.1, to.1, fault);
            }
        }
        Ok(Value::Null)
    })
}

fn number(call: &Call<'_>, name: &str, most: f64) -> Answer<f64> {
    let number = call.param(name)?;
    let wrong = || {
        Raised::Machine(format!(
            "the {name} of a {} is from 0 to {most}, not {number}",
            call.method
        ))
    };
    if (0.0..=most).contains(&number) { Ok(number) } else { Err(wrong()) }
}

fn wait_for_packet(call: &Call<'_>) -> Answer {
    let station = |name| {
        call.param::<Option<String>>(name)?.map(|it| Ok(call.node(&it)?.station)).transpose()
    };
    let protocols = call.param::<Option<String>>("protocol")?.map(|name| {
        let known = PROTOCOLS.iter().find(|(known, _)| known.eq_ignore_ascii_case(&name));
        known
            .map(|it| it.1)
            .ok_or(Raised::Machine(format!("'{name}' is not tcp, udp, icmp or sctp")))
    });
    let (from, to): (Answer<_>, _) = (station("source"), station("to"));
    let filter = Filter {
        from: from?,
        to: to?,
        port: call.param("port")?,
        protocols: protocols.transpose()?,
    };
    let given =
        ["protocol", "source", "to", "port"].into_iter().filter(|it| !call.params[it].is_null());
    let subject =
        given.map(|it| format!("{it}={}", call.params[it])).collect::<Vec<_>>().join(", ");
    let (timeout, patience) = call.patience()?;
    call.step("", &subject, || {
        let found = call.network.poll(patience, || Ok(call.network.switch.take_packet(&filter)))?;
        let late =
            || format!("no packet came within {:?} ({subject})", timeout.unwrap_or_default());
        let (from, to, packet) = found.ok_or_else(|| Raised::Assertion(late()))?;
        let protocol = PROTOCOLS.iter().find(|(_, numbers)| numbers.contains(&packet.protocol));
        Ok(json!({
            "source": call.network.nodes[from].name(),
            "to": call.network.nodes[to].name(),
            "protocol": protocol.map_or_else(|| packet.protocol.to_string(), |it| it.0.into()),
            "source_address": packet.source,
            "address": packet.destination,
            "source_port": packet.ports.map(|ports| ports.0),
            "port": packet.ports.map(|ports| ports.1),
        }))
    })
}
