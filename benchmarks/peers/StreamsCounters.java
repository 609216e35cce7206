import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.core.JsonToken;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.File;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.CompletableFuture;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.RocksDBConfigSetter;
import org.apache.kafka.streams.state.StoreBuilder;
import org.apache.kafka.streams.state.Stores;
import org.rocksdb.BlockBasedTableConfig;
import org.rocksdb.Cache;
import org.rocksdb.LRUCache;
import org.rocksdb.Options;

/**
 * Kafka Streams joining clicks to impressions and counting both by position, exactly once.
 *
 * <p>One task holds all the families, so none needs a repartition. Keys are 64-bit hashes. It does
 * no decay, and drops a click that comes before its impression. counting.py describes the job.
 */
public class StreamsCounters {
  static final ObjectMapper JSON = new ObjectMapper();
  // A counter's value has one entry for each slot that it was seen in: slot, impressions, clicks.
  static final int ENTRY = 9, IMPRESSIONS = 1, CLICKS = 5;
  // An impression's value: whether it was clicked, its slot, its time, and its fields' hashes.
  static final int CLICKED = 0, SLOT = 1, TIME = 2, HASHES = 10;

  final JsonNode job;
  final int[] positions, ageBands;
  final int[][] families;
  final long windowMs;
  final Map<String, Integer> places = new HashMap<>();
  final CompletableFuture<Void> done = new CompletableFuture<>();
  final List<int[][][]> counts = new ArrayList<>();
  KeyValueStore<Bytes, byte[]> counters, impressions;
  long eventsLeft, startedNs;

  // The event that was read last. A missing field's hash is 0.
  final long[] hashes;
  String type;
  long id, timeMs;
  int position;

  StreamsCounters(JsonNode job, long events) {
    this.job = job;
    eventsLeft = events;
    positions = JSON.convertValue(job.get("positions"), int[].class);
    ageBands = JSON.convertValue(job.get("age_bands"), int[].class);
    windowMs = job.get("window_ms").asLong();
    families =
        Arrays.stream(JSON.convertValue(job.get("families"), String[][].class))
            .map(fields -> Arrays.stream(fields).mapToInt(this::placeOf).toArray())
            .toArray(int[][]::new);
    hashes = new long[places.size()];
  }

  int placeOf(String field) {
    return places.computeIfAbsent(field, name -> places.size());
  }

  class Counting implements Processor<byte[], byte[], Void, Void> {
    @Override
    public void init(ProcessorContext<Void, Void> context) {
      counters = context.getStateStore("counters");
      impressions = context.getStateStore("impressions");
    }

    @Override
    public void process(Record<byte[], byte[]> record) {
      if (startedNs == 0) startedNs = cpuNs();
      if (eventsLeft-- <= 0) {
        done.complete(null);
        return;
      }
      read(record.value());
      switch (type) {
        case "impression" -> show();
        case "click" -> click();
        default -> readProbes();
      }
    }
  }

  void show() {
    int slot = reached(positions, position) - 1;
    ByteBuffer shown = ByteBuffer.allocate(HASHES + 8 * hashes.length);
    shown.put((byte) 0).put((byte) slot).putLong(timeMs).asLongBuffer().put(hashes);
    if (impressions.putIfAbsent(bytes(id), shown.array()) == null) count(slot, IMPRESSIONS);
  }

  void click() {
    byte[] shown = impressions.get(bytes(id));
    if (shown == null || shown[CLICKED] == 1) return;
    ByteBuffer fields = ByteBuffer.wrap(shown);
    if (timeMs - fields.getLong(TIME) > windowMs) return;
    shown[CLICKED] = 1;
    impressions.put(bytes(id), shown);
    fields.position(HASHES).asLongBuffer().get(hashes);
    count(shown[SLOT], CLICKS);
  }

  void count(int slot, int which) {
    for (int family = 0; family < families.length; family++) {
      Bytes key = keyOf(family);
      if (key == null) continue;
      byte[] old = counters.get(key);
      int at = 0, length = old == null ? 0 : old.length;
      while (at < length && old[at] != slot) at += ENTRY;
      byte[] value = old == null ? new byte[ENTRY] : Arrays.copyOf(old, Math.max(length, at + ENTRY));
      ByteBuffer entries = ByteBuffer.wrap(value).put(at, (byte) slot);
      entries.putInt(at + which, entries.getInt(at + which) + 1);
      counters.put(key, value);
    }
  }

  Bytes keyOf(int family) {
    long key = mix(family + 1);
    for (int place : families[family]) {
      if (hashes[place] == 0) return null;
      key = mix(key ^ hashes[place]);
    }
    return bytes(key);
  }

  void read(byte[] event) {
    Arrays.fill(hashes, 0);
    try (JsonParser parser = JSON.getFactory().createParser(event)) {
      parser.nextToken();
      for (String name; (name = parser.nextFieldName()) != null; ) {
        if (parser.nextToken() == JsonToken.VALUE_NULL) continue;
        switch (name) {
          case "type" -> type = parser.getText();
          case "impression_id" -> id = hash(parser);
          case "timestamp" -> timeMs = Instant.parse(parser.getText()).toEpochMilli();
          case "position" -> position = parser.getIntValue();
          case "age" -> hashes[places.get("age_band")] = mix(1 + reached(ageBands, parser.getIntValue()));
          default -> {
            Integer place = places.get(name);
            if (place != null) hashes[place] = hash(parser);
          }
        }
      }
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  void readProbes() {
    long pausedNs = cpuNs();
    for (JsonNode probe : job.get("probes")) {
      read(probe.toString().getBytes(StandardCharsets.UTF_8));
      int[][][] found = new int[families.length][positions.length][2];
      for (int family = 0; family < families.length; family++) {
        Bytes key = keyOf(family);
        byte[] value = key == null ? null : counters.get(key);
        for (int at = 0; value != null && at < value.length; at += ENTRY) {
          ByteBuffer entries = ByteBuffer.wrap(value);
          found[family][value[at]] = new int[] {entries.getInt(at + IMPRESSIONS), entries.getInt(at + CLICKS)};
        }
      }
      counts.add(found);
    }
    startedNs += cpuNs() - pausedNs;
    done.complete(null);
  }

  static int reached(int[] starts, int value) {
    int count = 0;
    while (count < starts.length && starts[count] <= value) count++;
    return count;
  }

  /** FNV-1a of the token's text, with no String made. */
  static long hash(JsonParser parser) throws IOException {
    char[] text = parser.getTextCharacters();
    long hash = 0xCBF29CE484222325L;
    for (int at = parser.getTextOffset(), end = at + parser.getTextLength(); at < end; at++) {
      hash = (hash ^ text[at]) * 0x100000001B3L;
    }
    return mix(hash);
  }

  static long mix(long value) {
    value = (value ^ value >>> 32) * 0x9E3779B97F4A7C15L;
    return value ^ value >>> 29;
  }

  static Bytes bytes(long value) {
    return Bytes.wrap(ByteBuffer.allocate(8).putLong(value).array());
  }

  static long cpuNs() {
    return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
  }

  static StoreBuilder<KeyValueStore<Bytes, byte[]>> store(String name) {
    return Stores.keyValueStoreBuilder(Stores.persistentKeyValueStore(name), Serdes.Bytes(), Serdes.ByteArray());
  }

  /** The defaults, with more memory. They have a Bloom filter and no compression. */
  public static class Roomy implements RocksDBConfigSetter {
    final Cache blocks = new LRUCache(512L << 20);

    @Override
    public void setConfig(String store, Options options, Map<String, Object> configs) {
      options.setTableFormatConfig(((BlockBasedTableConfig) options.tableFormatConfig()).setBlockCache(blocks));
      options.setWriteBufferSize(64L << 20);
    }

    @Override
    public void close(String store, Options options) {
      blocks.close();
    }
  }

  /** From empty state, until the last commit. Returns the CPU-seconds since its first event. */
  double run(String name) {
    String topic = job.get("topic").asText();
    Properties settings = new Properties();
    settings.put("application.id", topic + "-" + name);
    settings.put("bootstrap.servers", job.get("servers").asText());
    settings.put("state.dir", job.get("folder").asText());
    settings.put("processing.guarantee", "exactly_once_v2");
    settings.put("commit.interval.ms", 10_000);
    settings.put("statestore.cache.max.bytes", 256L << 20);
    settings.put("rocksdb.config.setter", Roomy.class);
    settings.put("producer.transaction.timeout.ms", 600_000);
    settings.put("producer.batch.size", 1 << 19);
    settings.put("consumer.max.partition.fetch.bytes", 4 << 20);
    settings.put("enable.metrics.push", false);
    Topology topology =
        new Topology()
            .addSource("events", Serdes.ByteArray().deserializer(), Serdes.ByteArray().deserializer(), topic)
            .addProcessor("count", () -> new Counting(), "events")
            .addStateStore(store("counters").withCachingEnabled(), "count")
            .addStateStore(store("impressions"), "count");
    try (KafkaStreams streams = new KafkaStreams(topology, settings)) {
      streams.setUncaughtExceptionHandler(
          error -> {
            done.completeExceptionally(error);
            return StreamThreadExceptionResponse.SHUTDOWN_CLIENT;
          });
      streams.start();
      done.join();
    }
    return (cpuNs() - startedNs) / 1e9;
  }

  public static void main(String[] arguments) throws IOException {
    JsonNode job = JSON.readTree(new File(System.getenv("PEER_JOB")));
    double warmUpS = new StreamsCounters(job, job.get("warm_up").asLong()).run("warm-up");
    System.err.printf("Kafka Streams warmed up in %.1f CPU-seconds%n", warmUpS);
    StreamsCounters timed = new StreamsCounters(job, Long.MAX_VALUE);
    Map<String, Object> answer = Map.of("cpu_s", timed.run("timed"), "counts", timed.counts);
    JSON.writeValue(new File(job.get("answer").asText()), answer);
  }
}
