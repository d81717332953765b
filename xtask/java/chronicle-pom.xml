<?xml version="1.0" encoding="UTF-8"?>
<!-- Only names Chronicle Queue's jars, for xtask/src/java.rs, which sets the version. Maven builds nothing here. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>mqsilo</groupId>
  <artifactId>chronicle-jars</artifactId>
  <version>0</version>

  <dependencies>
    <dependency>
      <groupId>net.openhft</groupId>
      <artifactId>chronicle-queue</artifactId>
      <version>${library.version}</version>
      <exclusions>
        <!-- It would report each start to its makers. -->
        <exclusion>
          <groupId>net.openhft</groupId>
          <artifactId>chronicle-analytics</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
    <!-- For the harness, as among RocketMQ's jars. -->
    <dependency>
      <groupId>com.alibaba</groupId>
      <artifactId>fastjson</artifactId>
      <version>1.2.83</version>
    </dependency>
  </dependencies>
</project>
