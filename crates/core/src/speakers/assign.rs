//! Gives each piece to a speaker: by its print, and where that says little, by what the segmentation heard around it.

use ndarray::ArrayView1;
use whisperq_model::Piece;

use super::voice::{Voice, weight};
use super::{Turn, joined};

/// Against a cosine times a piece's weight, which is about 2 for a second and a half: what speaks for the speaker of pieces
/// that a window heard as the same voice, against that of its other voices, and against one who is speaking already.
const SAME_VOICE: f32 = 0.2;
const OTHER_VOICE: f32 = -0.08;
const AT_ONCE: f32 = -0.75;
/// A window has fewer pieces than this.
const NEIGHBOURS: usize = 24;

/// `pieces` are one channel's, by their starts. `candidates` are the indices of its speakers, and at least one.
pub fn turns(pieces: &[Piece], voices: &[Voice], candidates: &[usize]) -> Vec<Turn<usize>> {
    let lengths: Vec<f32> = voices.iter().map(|voice| voice.sum.dot(&voice.sum).sqrt()).collect();
    let by_print = |piece: &Piece, speaker: usize| {
        let sum = &voices[speaker].sum;
        let is_comparable = !sum.is_empty() && sum.len() == piece.print.len();
        if is_comparable {
            weight(piece) * sum.dot(&ArrayView1::from(&piece.print)) / lengths[speaker]
        } else {
            0.0
        }
    };
    let mut order: Vec<usize> = (0..pieces.len()).collect();
    order.sort_by(|a, b| pieces[*b].alone_s.total_cmp(&pieces[*a].alone_s));
    // The surest go first, and in the second round each knows all its neighbours.
    let mut speakers: Vec<Option<usize>> = vec![None; pieces.len()];
    for &index in order.iter().chain(&order) {
        let near = index.saturating_sub(NEIGHBOURS)..pieces.len().min(index + NEIGHBOURS);
        let others =
            near.filter(|other| *other != index).filter_map(|other| Some((&pieces[other], speakers[other]?)));
        let votes = votes(&pieces[index], others, voices.len());
        let scores = candidates
            .iter()
            .rev()
            .map(|speaker| (by_print(&pieces[index], *speaker) + votes[*speaker], *speaker));
        speakers[index] = scores.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, speaker)| speaker);
    }
    let turn = |(piece, speaker): (&Piece, Option<usize>)| {
        Some(Turn { speaker: speaker?, time: piece.time.clone() })
    };
    joined(pieces.iter().zip(speakers).filter_map(turn).collect())
}

/// What the pieces around one say for each speaker.
fn votes<'a>(piece: &Piece, others: impl Iterator<Item = (&'a Piece, usize)>, speakers: usize) -> Vec<f32> {
    let evidence = |piece: &Piece| piece.alone_s + 0.05;
    let mut votes = vec![0.0; speakers];
    // By whether a window heard the same voice: the evidence for each speaker.
    let mut heard = [votes.clone(), votes.clone()];
    for (other, speaker) in others {
        for own in &piece.heard_as {
            for theirs in other.heard_as.iter().filter(|theirs| theirs.window == own.window) {
                heard[usize::from(theirs == own)][speaker] += evidence(other);
            }
        }
        let shared = (piece.time.end.min(other.time.end) - piece.time.start.max(other.time.start)).max(0.0);
        let share = (shared / (piece.time.end - piece.time.start)) as f32;
        votes[speaker] += AT_ONCE * share * (evidence(other) / evidence(piece)).min(1.0);
    }
    for (by_speaker, factor) in heard.iter().zip([OTHER_VOICE, SAME_VOICE]) {
        let total = 1.0 + by_speaker.iter().sum::<f32>();
        votes.iter_mut().zip(by_speaker).for_each(|(vote, evidence)| *vote += factor * evidence / total);
    }
    votes
}
