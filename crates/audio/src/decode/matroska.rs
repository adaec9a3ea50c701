//! Walks Matroska and WebM. Their reader stops at the first damage, as if the file ended there.

use super::source::{Source, View, big_endian};

const SEGMENT: u32 = 0x1853_8067;
const CLUSTER: u32 = 0x1f43_b675;

pub fn has_cluster(source: &Source) -> bool {
    source.view().find(&CLUSTER.to_be_bytes(), 0).is_some()
}

/// Of the first cluster, in seconds. Writers count in milliseconds, and may put a checksum before the time.
pub fn first_time(source: &Source) -> Option<f64> {
    const TIMESTAMP: u64 = 0xe7;
    let view = &mut source.view();
    let mut at = view.find(&CLUSTER.to_be_bytes(), 0)?;
    (0..3).find_map(|_| {
        let ((id, _), (size, mask)) = number(view, &mut at).zip(number(view, &mut at))?;
        let value = big_endian(view.at(at, (size & mask).min(8) as usize));
        at += if id == u64::from(CLUSTER) { 0 } else { size & mask };
        (id == TIMESTAMP).then_some(value as f64 / 1000.0)
    })
}

/// The file, or after damage the next cluster onwards behind the same header; and whether it is whole.
pub fn readable_runs(source: &Source, most: usize) -> (Vec<Source>, bool) {
    let view = &mut source.view();
    let header = source.part(0..view.find(&CLUSTER.to_be_bytes(), 0).unwrap_or(0));
    let (mut runs, mut start) = (Vec::new(), 0);
    loop {
        let broken = walk(view, start).err();
        let next =
            broken.and_then(|cluster| view.find(&CLUSTER.to_be_bytes(), cluster.max(header.len()) + 1));
        let run = source.part(start..next.unwrap_or(u64::MAX));
        runs.push(if start == 0 { run } else { header.clone().then(run) });
        match next.filter(|_| runs.len() <= most) {
            Some(next) => start = next,
            None => return (runs, broken.is_none() && start == 0),
        }
    }
}

/// An error has the start of the cluster in which the structure breaks. Browsers give segments and
/// clusters no size, so only the blocks inside them show that.
fn walk(view: &mut View, mut at: u64) -> Result<(), u64> {
    let (mut cluster, mut promised, mut is_inside) = (at, 0, false);
    while at < view.len() {
        let start = at;
        let ((id, _), (size, mask)) = number(view, &mut at).zip(number(view, &mut at)).ok_or(cluster)?;
        promised = promised.max(if size & mask == mask { 0 } else { at + (size & mask) });
        match id {
            _ if id == u64::from(SEGMENT) => {}
            _ if id == u64::from(CLUSTER) => (cluster, is_inside) = (start, true),
            // What a cluster holds, and what may follow it.
            0xa0 | 0xa3 | 0xa7 | 0xab | 0xbf | 0xe7 | 0xec | 0x5854 => at += size & mask,
            0x1c53_bb6b | 0x1254_c367 | 0x114d_9b74 | 0x1043_a770 | 0x1941_a469 | 0x1549_a966
            | 0x1654_ae6b => at += size & mask,
            _ if is_inside => return Err(cluster),
            _ => at += size & mask,
        }
    }
    if at == view.len() && promised <= at { Ok(()) } else { Err(cluster) }
}

/// The numbers of the tracks that say that they are not the default. symphonia also counts those that say
/// nothing, which are.
pub fn not_default(view: &mut View) -> Vec<u64> {
    const TRACKS: u64 = 0x1654_ae6b;
    const ENTRY: u64 = 0xae;
    const NUMBER: u64 = 0xd7;
    const IS_DEFAULT: u64 = 0x88;
    let (mut at, mut tracks) = (0, Vec::new());
    while let Some(((id, _), (size, mask))) = number(view, &mut at).zip(number(view, &mut at)) {
        let value = big_endian(view.at(at, (size & mask).min(8) as usize));
        match (id, tracks.last_mut()) {
            _ if id == u64::from(CLUSTER) => break,
            (ENTRY, _) => tracks.push((0, true)),
            (NUMBER, Some(track)) => track.0 = value,
            (IS_DEFAULT, Some(track)) => track.1 = value != 0,
            _ => {}
        }
        if ![SEGMENT.into(), TRACKS, ENTRY].contains(&id) {
            at += size & mask;
        }
    }
    tracks.into_iter().filter(|(_, is_default)| !is_default).map(|(number, _)| number).collect()
}

/// A number of variable width with its marker, and the mask that removes the marker.
fn number(view: &mut View, at: &mut u64) -> Option<(u64, u64)> {
    let width = view.at(*at, 1).first().filter(|first| **first != 0)?.leading_zeros() as usize + 1;
    let bytes = Some(view.at(*at, width)).filter(|bytes| bytes.len() == width)?;
    *at += width as u64;
    Some((big_endian(bytes), (1 << (7 * width)) - 1))
}
