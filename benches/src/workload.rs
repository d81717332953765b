//! The standard workload: message n goes to queue `n % 16` of `orders`, with key `order-<n>` and tag `paid`.

/// The topic of every message.
pub const TOPIC: &str = "orders";
/// The tag of every message.
pub const TAG: &str = "paid";
/// How many queues the messages are spread over, unless a measurement says otherwise.
pub const QUEUES: u32 = 16;
/// What a unit of this workload holds beside its body and its key.
pub const UNIT_OVERHEAD: usize = 133;

const KEY_PREFIX: &str = "order-";

/// Spells keys without allocating.
#[derive(Debug)]
pub struct Keys(String);

impl Default for Keys {
    fn default() -> Self {
        Self(KEY_PREFIX.to_owned())
    }
}

impl Keys {
    /// The key of message `number`.
    #[inline]
    pub fn of(&mut self, number: u64) -> &str {
        self.0.truncate(KEY_PREFIX.len());
        self.0.push_str(itoa::Buffer::new().format(number));
        &self.0
    }
}

/// Makes the messages of one writer.
#[derive(Debug)]
pub struct Workload {
    keys: Keys,
    body: Vec<u8>,
    queues: u32,
}

impl Workload {
    /// Messages with bodies of `body_bytes`, spread over `queues`.
    pub fn new(body_bytes: usize, queues: u32) -> Self {
        Self { keys: Keys::default(), body: vec![b'x'; body_bytes], queues }
    }

    /// Message `number`.
    #[inline]
    pub fn draft(&mut self, number: u64) -> Draft<'_> {
        let queue = (number % u64::from(self.queues)) as u32;
        Draft { number, queue, key: self.keys.of(number), body: &self.body }
    }
}

/// Makes the batches of one writer. A batch goes to one queue, as RocketMQ's must.
#[derive(Debug)]
pub(crate) struct Batches {
    keys: Vec<Keys>,
    body: Vec<u8>,
    queues: u32,
}

impl Batches {
    pub(crate) fn new(len: u64, Workload { body, queues, .. }: Workload) -> Self {
        Self { keys: (0..len).map(|_| Keys::default()).collect(), body, queues }
    }

    /// The batch that starts with message `first`, and stops short of message `end`.
    pub(crate) fn drafts(&mut self, first: u64, end: u64) -> impl Iterator<Item = Draft<'_>> {
        let (queue, body) = ((first / self.keys.len() as u64 % u64::from(self.queues)) as u32, &self.body[..]);
        (first..end).zip(&mut self.keys).map(move |(number, keys)| Draft { number, queue, key: keys.of(number), body })
    }
}

/// One message, in no store's own terms.
#[derive(Clone, Copy, Debug)]
pub struct Draft<'a> {
    /// Its place in the workload.
    pub number: u64,
    /// Its queue id.
    pub queue: u32,
    /// Its only key.
    pub key: &'a str,
    /// Its body.
    pub body: &'a [u8],
}

#[cfg(feature = "mqsilo")]
impl<'a> Draft<'a> {
    /// The message in mqsilo's terms.
    #[inline]
    pub fn message(self) -> mqsilo::Message<'a> {
        mqsilo::Message::new(TOPIC, self.body).queue(self.queue).key(self.key).tag(TAG)
    }
}

/// A transaction of two messages: one with `account` as its key and `id` as its id, and `draft` as it is.
#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    /// No earlier transfer may have it.
    pub id: &'a str,
    /// The key that the condition is about.
    pub account: &'a str,
    /// Where that key's newest message must lie.
    pub newest: Option<u64>,
    /// It gives both messages their queue and body.
    pub draft: Draft<'a>,
}
