package main

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/reel/reel/client"
	bt "github.com/reel/reel/internal/testing/brokertest"
)

// BenchmarkFailover times from the kill of a partition's leader to the next confirmed append.
func BenchmarkFailover(b *testing.B) {
	c := newRealCluster(b)
	c.bootstrap("a", "b", "c")
	ctx := b.Context()
	topic := bt.Must(c.dial("user", client.Options{}).Topic(ctx, "t", client.TopicOptions{}))(b)
	var took []time.Duration
	for b.Loop() {
		bt.Must(topic.Append(ctx, client.Record{}))(b)
		leader := bt.Must(topic.Map(ctx))(b).Partitions[0].Leader.Name
		killed := time.Now()
		c.signal(leader, syscall.SIGKILL)
		bt.Must(topic.Append(ctx, client.Record{}))(b)
		took = append(took, time.Since(killed))
		c.start(leader)
		time.Sleep(time.Second) // for it to catch up
	}
	slices.Sort(took)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(took[len(took)/2].Seconds(), "median-s")
	b.ReportMetric(took[len(took)-1].Seconds(), "worst-s")
}

// BenchmarkIdlePartitions gives what each of three nodes spends on 1,000 partitions
// with three replicas, each of which has one message.
func BenchmarkIdlePartitions(b *testing.B) {
	const partitions = 1000
	c := newRealCluster(b)
	c.bootstrap("a", "b", "c")
	began := time.Now()
	topic := bt.Must(c.dial("user", client.Options{}).TopicWith(b.Context(), "t", client.TopicOptions{}, client.Layout{Partitions: partitions}))(b)
	for i := range partitions {
		bt.Must(topic.Partition(i).Append(b.Context(), client.Record{}))(b)
	}
	b.Logf("created and written to in %v", time.Since(began))
	time.Sleep(5 * time.Second)
	usage := func() (cpuSeconds, residentMiB float64) {
		for _, cmd := range c.running {
			stat := strings.Fields(string(bt.Must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", cmd.Process.Pid)))(b)))
			field := func(n int) float64 { return bt.Must(strconv.ParseFloat(stat[n-1], 64))(b) / float64(len(c.running)) }
			const user, system, resident, ticksPerSecond = 14, 15, 24, 100 // as in proc_pid_stat(5)
			cpuSeconds += (field(user) + field(system)) / ticksPerSecond
			residentMiB += field(resident) * float64(os.Getpagesize()) / (1 << 20)
		}
		return cpuSeconds, residentMiB
	}
	before, _ := usage()
	for b.Loop() {
		time.Sleep(time.Second)
	}
	after, resident := usage()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(100*(after-before)/b.Elapsed().Seconds(), "%core/node")
	b.ReportMetric(resident, "MiB/node")
}
