import java.io.File;
import java.io.IOException;
import java.nio.channels.FileChannel;
import java.nio.file.NoSuchFileException;
import java.util.TreeMap;
import net.openhft.chronicle.bytes.Bytes;
import net.openhft.chronicle.queue.ExcerptAppender;
import net.openhft.chronicle.queue.ExcerptTailer;
import net.openhft.chronicle.queue.RollCycles;
import net.openhft.chronicle.queue.impl.single.SingleChronicleQueue;
import net.openhft.chronicle.queue.impl.single.SingleChronicleQueueBuilder;
import net.openhft.chronicle.wire.DocumentContext;

/** Chronicle Queue through its lowest-level API, with one appender. Each document is a number and the body. */
public final class Chronicle implements Subject {
    private static final RollCycles CYCLE = RollCycles.DEFAULT;
    /** The size of a mapped block: four times Chronicle's default, so that it maps a new block less often. */
    private static final long BLOCK_BYTES = 256 << 20;
    private static final long SYNC_MILLIS = 500;
    private static final int DOCUMENT_OVERHEAD = Integer.BYTES + Long.BYTES;

    private final SingleChronicleQueue queue;
    private final ExcerptAppender appender;
    private final long segmentBytes;
    /** How far the queue's clock is ahead. Chronicle rolls only by time, so each full file adds one cycle. */
    private long millisAhead;
    private long bytesInFile;
    private byte[] readBody = new byte[0];
    private final TreeMap<Integer, File> released = new TreeMap<>();

    public static void main(String[] args) throws Exception {
        Bench.serve(Chronicle::new);
    }

    private Chronicle(Request request) {
        SingleChronicleQueueBuilder builder = SingleChronicleQueueBuilder.binary(request.dir()).rollCycle(CYCLE);
        builder.blockSize(BLOCK_BYTES);
        segmentBytes = request.segmentBytes() == null ? Long.MAX_VALUE : request.segmentBytes();
        if (request.segmentBytes() != null) {
            builder.timeProvider(() -> System.currentTimeMillis() + millisAhead);
        }
        if (request.hasRetention()) {
            builder.storeFileListener(this::deleteOldest);
        }
        queue = builder.build();
        appender = queue.createAppender();
        if (Boolean.getBoolean("bench.syncs")) {
            Thread syncer = new Thread(this::syncPeriodically);
            syncer.setDaemon(true);
            syncer.start();
        }
    }

    /** Syncs the queue's files in the background until it is closed. The appender never waits for these syncs. */
    private void syncPeriodically() {
        try {
            while (!queue.isClosed()) {
                Thread.sleep(SYNC_MILLIS);
                File[] files = queue.file().listFiles((dir, name) -> name.endsWith(SingleChronicleQueue.SUFFIX));
                for (File file : files == null ? new File[0] : files) {
                    try (FileChannel channel = FileChannel.open(file.toPath())) {
                        channel.force(false);
                    } catch (NoSuchFileException deleted) {
                        // Retention has deleted the file since it was listed.
                    }
                }
            }
        } catch (IOException | InterruptedException failure) {
            failure.printStackTrace();
            System.exit(1);
        }
    }

    /** Deletes the oldest released files. Chronicle has no retention, and its docs suggest such a listener. */
    private synchronized void deleteOldest(int cycle, File file) {
        released.put(cycle, file);
        while (released.size() >= Request.SEGMENTS_KEPT) {
            released.pollFirstEntry().getValue().delete();
        }
    }

    @Override
    public void append(long number, int queues, byte[] body) {
        if (bytesInFile >= segmentBytes) {
            millisAhead += CYCLE.lengthInMillis();
            bytesInFile = 0;
        }
        try (DocumentContext document = appender.writingDocument()) {
            document.wire().bytes().writeLong(number).write(body);
        }
        bytesInFile += DOCUMENT_OVERHEAD + body.length;
    }

    @Override
    public void awaitReadable(long last) {
        try (ExcerptTailer tailer = queue.createTailer()) {
            Bench.check(tailer.moveToIndex(appender.lastIndexAppended()), "the last message is not found");
            try (DocumentContext document = tailer.readingDocument()) {
                Bench.check(document.wire().bytes().readLong() == last, "the last message is another");
            }
        }
    }

    /** Does nothing, because Chronicle itself never syncs and leaves write-back to the kernel. */
    @Override
    public void sync() {}

    /** Reads Chronicle's single queue, which holds every message, and ignores `queues`. */
    @Override
    public long read(int queues) {
        long bodyBytes = 0;
        try (ExcerptTailer tailer = queue.createTailer()) {
            for (int length; (length = readOne(tailer)) >= 0; ) {
                bodyBytes += length;
            }
        }
        return bodyBytes;
    }

    /** Copies the next body out and returns its length, or -1 at the end. */
    private int readOne(ExcerptTailer tailer) {
        try (DocumentContext document = tailer.readingDocument()) {
            if (!document.isPresent()) {
                return -1;
            }
            Bytes<?> bytes = document.wire().bytes();
            bytes.readLong();
            if (readBody.length != bytes.readRemaining()) {
                readBody = new byte[(int) bytes.readRemaining()];
            }
            return bytes.read(readBody);
        }
    }

    /** Estimates the log's size as one segment for each file, because the files are sparse. */
    @Override
    public long logBytes() {
        return queue.file().list((dir, name) -> name.endsWith(SingleChronicleQueue.SUFFIX)).length * segmentBytes;
    }
}
