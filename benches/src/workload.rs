//! The standard workload: message n goes to queue `n % 16` of `orders`, with key `order-<n>` and tag `paid`.

/// The topic of every message.
pub const TOPIC: &str = "orders";
/// The tag of every message.
pub const TAG: &str = "paid";
/// How many queues the messages are spread over, unless a measurement says otherwise.
pub const QUEUES: u32 = 16;
/// The bytes that a stored message of this workload needs in addition to its body and its key.
pub const UNIT_OVERHEAD: usize = 133;
/// The length of a key in the varied workload, whose keys, topics, queues and tags are random.
pub const VARIED_KEY_BYTES: usize = 23;

/// Returns the size of a stored message of the varied workload.
pub fn varied_unit_bytes(body_bytes: usize) -> usize {
    UNIT_OVERHEAD + VARIED_KEY_BYTES + body_bytes
}

const KEY_PREFIX: &str = "order-";

/// A reusable buffer that formats message keys without allocating.
#[derive(Debug)]
pub struct Keys(String);

impl Default for Keys {
    fn default() -> Self {
        Self(KEY_PREFIX.to_owned())
    }
}

impl Keys {
    /// Returns the key of message `number`.
    #[inline]
    pub fn of(&mut self, number: u64) -> &str {
        self.0.truncate(KEY_PREFIX.len());
        self.0.push_str(itoa::Buffer::new().format(number));
        &self.0
    }
}

/// Generates the messages of one writer.
#[derive(Debug)]
pub struct Workload {
    keys: Keys,
    body: Vec<u8>,
    queues: u32,
}

impl Workload {
    /// Creates a generator of messages with bodies of `body_bytes`, which are spread over `queues` queues.
    pub fn new(body_bytes: usize, queues: u32) -> Self {
        Self { keys: Keys::default(), body: vec![b'x'; body_bytes], queues }
    }

    /// Returns message `number` of the workload.
    #[inline]
    pub fn draft(&mut self, number: u64) -> Draft<'_> {
        let queue = (number % u64::from(self.queues)) as u32;
        Draft { number, queue, key: self.keys.of(number), body: &self.body }
    }
}

/// Generates the batches of one writer. All messages of a batch go to one queue, as RocketMQ requires.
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

    /// Returns the batch that starts with message number `first`. It is cut short before message number `end`.
    pub(crate) fn drafts(&mut self, first: u64, end: u64) -> impl Iterator<Item = Draft<'_>> {
        let (queue, body) = ((first / self.keys.len() as u64 % u64::from(self.queues)) as u32, &self.body[..]);
        (first..end).zip(&mut self.keys).map(move |(number, keys)| Draft { number, queue, key: keys.of(number), body })
    }
}

/// One message of the workload, in a form that is independent of any store.
#[derive(Clone, Copy, Debug)]
pub struct Draft<'a> {
    /// The message's number in the workload.
    pub number: u64,
    /// The id of the message's queue.
    pub queue: u32,
    /// The message's only key.
    pub key: &'a str,
    /// The message's body.
    pub body: &'a [u8],
}

#[cfg(feature = "mqsilo")]
impl<'a> Draft<'a> {
    /// Converts the draft into a mqsilo message.
    #[inline]
    pub fn message(self) -> mqsilo::Message<'a> {
        mqsilo::Message::new(TOPIC, self.body).queue(self.queue).key(self.key).tag(TAG)
    }
}

/// A transaction of two messages. The first has `account` as its key and `id` as its dedup id, and the second is
/// `draft`.
#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    /// The dedup id, which no earlier transfer may have used.
    pub id: &'a str,
    /// The key whose newest message the transaction's condition checks.
    pub account: &'a str,
    /// The position that the account's newest message must have, or `None` if it must have no message yet.
    pub newest: Option<u64>,
    /// The second message, which also supplies the queue and body of the first.
    pub draft: Draft<'a>,
}
