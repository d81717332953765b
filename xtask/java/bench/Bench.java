import com.alibaba.fastjson.JSON;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.Timer;
import java.util.TimerTask;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.LongAccumulator;

/** The loops of `benches/src` for Java stores: a request on each line of input, and its figures on a line of output. */
final class Bench {
    private static final int APPENDS_PER_CLOCK_READING = 256;
    private static final int LOOKUPS_PER_CLOCK_READING = 64;
    private static final int LIMITS_UNTIMED = 2;
    private static final int LIMITS_TIMED = 10;
    private static final int USUAL_UNIT_OVERHEAD = 146;
    private static final int SAMPLE_MILLIS = 50;
    private static final Map<String, Double> PERCENTILES =
        Map.of("p50_us", 0.5, "p99_us", 0.99, "p99_9_us", 0.999, "p99_99_us", 0.9999, "max_us", 1.0);

    private final Subject store;
    private final SplittableRandom random = new SplittableRandom(1);
    private long nextMessage;

    interface Opener {
        Subject open(Request first) throws Exception;
    }

    /** The first request opens the store. */
    static void serve(Opener opener) throws Exception {
        PrintStream answers = System.out;
        // RocketMQ logs to standard output.
        System.setOut(new PrintStream(OutputStream.nullOutputStream()));
        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        Bench bench = null;
        for (String line; (line = requests.readLine()) != null; ) {
            Request request = new Request(JSON.parseObject(line));
            if (bench == null) {
                bench = new Bench(opener.open(request));
            }
            Map<String, Double> figures = bench.measure(request);
            bench.store.sync();
            answers.println(JSON.toJSONString(figures));
            answers.flush();
        }
    }

    private Bench(Subject store) {
        this.store = store;
    }

    private Map<String, Double> measure(Request request) throws Exception {
        return switch (request.work()) {
            case "append", "load" -> flood(request, request.messages(), APPENDS_PER_CLOCK_READING);
            case "steady" -> steady(request);
            case "durable" -> flood(request, request.messages(), 1);
            case "paced" -> paced(request);
            case "read" -> read(request);
            case "hit" -> lookUp(request, true);
            case "miss" -> lookUp(request, false);
            default -> throw new IllegalArgumentException("no Java store is measured on " + request.work());
        };
    }

    /** The first writer is this thread, since a Chronicle appender stays with the thread that made it. */
    private Map<String, Double> flood(Request request, long messages, int perClockReading) throws Exception {
        long first = nextMessage;
        long started = System.nanoTime();
        List<FutureTask<Written>> writers = new ArrayList<>();
        for (int writer = 0; writer < request.writers(); writer++) {
            long from = first + (long) writer * request.batch();
            writers.add(new FutureTask<>(() -> write(request, from, first + messages, perClockReading, started)));
        }
        writers.stream().skip(1).forEach(writer -> new Thread(writer).start());
        writers.get(0).run();
        long appended = 0;
        for (FutureTask<Written> writer : writers) {
            appended += writer.get().count;
        }
        store.awaitReadable(writers.get(0).get().last);
        nextMessage += appended;
        return rate(appended, started);
    }

    private record Written(long count, long last) {}

    private Written write(Request request, long from, long end, int perClockReading, long started) {
        int batch = request.batch();
        long appended = 0;
        long last = from;
        int untilClockReading = perClockReading;
        for (long number = from; number < end; number += (long) request.writers() * batch) {
            int count = (int) Math.min(batch, end - number);
            if (batch == 1) {
                store.append(number, request.queues(), request.body());
            } else {
                store.appendBatch(number, count, (int) (number / batch % request.queues()), request.body());
            }
            appended += count;
            last = number + count - 1;
            if (--untilClockReading == 0) {
                if (request.timeIsUp(started)) {
                    break;
                }
                untilClockReading = perClockReading;
            }
        }
        return new Written(appended, last);
    }

    private Map<String, Double> steady(Request request) throws Exception {
        long unitBytes = USUAL_UNIT_OVERHEAD + request.body().length;
        long messagesKept = (request.keepBytes() + unitBytes - 1) / unitBytes;
        if (nextMessage == 0) {
            flood(request, LIMITS_UNTIMED * messagesKept, APPENDS_PER_CLOCK_READING);
        }
        LongAccumulator most = new LongAccumulator(Math::max, store.logBytes());
        Timer sampler = every(SAMPLE_MILLIS, () -> most.accumulate(store.logBytes()));
        Map<String, Double> figures = flood(request, LIMITS_TIMED * messagesKept, APPENDS_PER_CLOCK_READING);
        sampler.cancel();
        figures.put("most_log_bytes", most.doubleValue());
        return figures;
    }

    private Map<String, Double> paced(Request request) throws Exception {
        long[] latencies = new long[(int) request.messages()];
        long started = System.nanoTime();
        for (int sent = 0; sent < latencies.length; sent++) {
            long due = started + sent * 1_000_000_000L / request.rate();
            while (System.nanoTime() < due) {}
            store.append(nextMessage++, request.queues(), request.body());
            latencies[sent] = System.nanoTime() - due;
        }
        Map<String, Double> figures = rate(request.messages(), started);
        Arrays.sort(latencies);
        PERCENTILES.forEach(
            (name, share) -> figures.put(name, latencies[(int) Math.ceil(latencies.length * share) - 1] / 1e3));
        return figures;
    }

    private Map<String, Double> read(Request request) throws Exception {
        long started = System.nanoTime();
        long read = 0;
        do {
            long bodyBytes = store.read(request.queues());
            check(bodyBytes == request.messages() * request.body().length, "the queues hold something else");
            read += request.messages();
        } while (request.millis() != null && !request.timeIsUp(started));
        return rate(read, started);
    }

    private Map<String, Double> lookUp(Request request, boolean present) {
        long first = present ? 0 : request.messages();
        long started = System.nanoTime();
        long done = 0;
        while (done < request.lookups()) {
            check(store.find(first + random.nextLong(request.messages())) == present, "a lookup is wrong");
            if (++done % LOOKUPS_PER_CLOCK_READING == 0 && request.timeIsUp(started)) {
                break;
            }
        }
        return rate(done, started);
    }

    private static Map<String, Double> rate(double operations, long started) {
        double seconds = (System.nanoTime() - started) / 1e9;
        return new HashMap<>(Map.of("operations", operations, "seconds", seconds, "per_second", operations / seconds));
    }

    /** Repeats `work` on a thread of its own, until the timer is cancelled. */
    static Timer every(long millis, Runnable work) {
        Timer timer = new Timer(true);
        timer.schedule(new TimerTask() {
            @Override
            public void run() {
                work.run();
            }
        }, millis, millis);
        return timer;
    }

    static void check(boolean holds, String otherwise) {
        if (!holds) {
            throw new IllegalStateException(otherwise);
        }
    }
}
