//! Walks Matroska and WebM. Their reader stops at the first damage, as if the file ended there.

use super::source::{Source, View, big_endian};

const SEGMENT: u64 = 0x1853_8067;
const CLUSTER: u64 = 0x1f43_b675;

fn find_cluster(view: &mut View, from: u64) -> Option<u64> {
    view.find(&(CLUSTER as u32).to_be_bytes(), from)
}

pub fn has_cluster(source: &Source) -> bool {
    find_cluster(&mut source.view(), 0).is_some()
}

/// The first cluster's time in seconds. Writers count in milliseconds, and may put a checksum before the time.
pub fn first_time(source: &Source) -> Option<f64> {
    const TIMESTAMP: u64 = 0xe7;
    let view = &mut source.view();
    let mut at = find_cluster(view, 0)?;
    (0..3).find_map(|_| {
        let Element { id, size, .. } = element(view, &mut at)?;
        let value = big_endian(view.at(at, size.min(8) as usize));
        at += if id == CLUSTER { 0 } else { size };
        (id == TIMESTAMP).then_some(value as f64 / 1000.0)
    })
}

/// The file, or after damage the next cluster onwards behind the same header; and whether it is whole.
pub fn readable_runs(source: &Source, limit: usize) -> (Vec<Source>, bool) {
    let view = &mut source.view();
    let header = source.part(0..find_cluster(view, 0).unwrap_or(0));
    let mut runs = Vec::new();
    let mut start = 0;
    loop {
        let broken = walk(view, start).err();
        let next = broken.and_then(|cluster| find_cluster(view, cluster.max(header.len()) + 1));
        let run = source.part(start..next.unwrap_or(u64::MAX));
        runs.push(if start == 0 { run } else { header.clone().then(run) });
        match next.filter(|_| runs.len() <= limit) {
            Some(next) => start = next,
            None => return (runs, broken.is_none() && start == 0),
        }
    }
}

/// An error has the start of the cluster in which the structure breaks. Browsers give segments and
/// clusters no size, so only the blocks inside them show that.
fn walk(view: &mut View, mut at: u64) -> Result<(), u64> {
    let mut cluster = at;
    let mut promised = 0;
    let mut is_inside = false;
    while at < view.len() {
        let start = at;
        let Element { id, size, is_sized } = element(view, &mut at).ok_or(cluster)?;
        promised = promised.max(if is_sized { at + size } else { 0 });
        match id {
            SEGMENT => {}
            CLUSTER => {
                cluster = start;
                is_inside = true;
            }
            // What a cluster holds, and what may follow it.
            0xa0 | 0xa3 | 0xa7 | 0xab | 0xbf | 0xe7 | 0xec | 0x5854 => at += size,
            0x1c53_bb6b | 0x1254_c367 | 0x114d_9b74 | 0x1043_a770 | 0x1941_a469 | 0x1549_a966
            | 0x1654_ae6b => at += size,
            _ if is_inside => return Err(cluster),
            _ => at += size,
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
    let mut at = 0;
    let mut tracks = Vec::new();
    while let Some(Element { id, size, .. }) = element(view, &mut at) {
        let value = big_endian(view.at(at, size.min(8) as usize));
        match (id, tracks.last_mut()) {
            (CLUSTER, _) => break,
            (ENTRY, _) => tracks.push((0, true)),
            (NUMBER, Some(track)) => track.0 = value,
            (IS_DEFAULT, Some(track)) => track.1 = value != 0,
            _ => {}
        }
        if ![SEGMENT, TRACKS, ENTRY].contains(&id) {
            at += size;
        }
    }
    tracks.into_iter().filter(|(_, is_default)| !is_default).map(|(number, _)| number).collect()
}

struct Element {
    id: u64,
    size: u64,
    /// A size with all its bits set stands for an unknown one.
    is_sized: bool,
}

/// Reads an element's header, and leaves `at` at its body.
fn element(view: &mut View, at: &mut u64) -> Option<Element> {
    let (id, _) = number(view, at)?;
    let (size, mask) = number(view, at)?;
    Some(Element { id, size: size & mask, is_sized: size & mask != mask })
}

/// A number of variable width with its marker, and the mask that removes the marker.
fn number(view: &mut View, at: &mut u64) -> Option<(u64, u64)> {
    let width = view.at(*at, 1).first().filter(|first| **first != 0)?.leading_zeros() as usize + 1;
    let bytes = Some(view.at(*at, width)).filter(|bytes| bytes.len() == width)?;
    *at += width as u64;
    Some((big_endian(bytes), (1 << (7 * width)) - 1))
}
