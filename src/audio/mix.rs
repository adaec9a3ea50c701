//! Channels to mono.

pub fn to_mono(channels: Vec<Vec<f32>>) -> Vec<f32> {
    let share = 1.0 / channels.len() as f32;
    let mut channels = channels.into_iter();
    let mut mono = channels.next().unwrap_or_default();
    for channel in channels {
        mono.iter_mut().zip(channel).for_each(|(sum, sample)| *sum += sample);
    }
    mono.iter_mut().for_each(|sum| *sum *= share);
    mono
}
