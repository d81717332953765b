import com.alibaba.fastjson.JSONObject;
import java.nio.charset.StandardCharsets;

/** What to measure: see `benches/src/request.rs`. */
record Request(
    String work,
    String dir,
    long messages,
    byte[] body,
    int batch,
    int writers,
    int queues,
    long lookups,
    Long millis,
    long rate,
    Integer segmentBytes,
    Integer indexEntries,
    Integer indexSlots) {

    static final int SEGMENTS_KEPT = 4;

    Request(JSONObject json) {
        this(
            json.getString("work"),
            json.getString("dir"),
            json.getLongValue("messages"),
            "x".repeat(json.getIntValue("body_bytes")).getBytes(StandardCharsets.US_ASCII),
            json.getIntValue("batch"),
            json.getIntValue("writers"),
            json.getIntValue("queues"),
            json.getLongValue("lookups"),
            json.getLong("millis"),
            json.getLongValue("rate"),
            json.getInteger("segment_bytes"),
            json.getInteger("index_entries"),
            json.getInteger("index_slots"));
    }

    boolean hasRetention() {
        return work.equals("steady");
    }

    long keepBytes() {
        return (long) SEGMENTS_KEPT * segmentBytes;
    }

    boolean timeIsUp(long started) {
        return millis != null && System.nanoTime() - started >= millis * 1_000_000;
    }
}
