package leaselock_test

import (
	"context"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	ctrlmetrics "sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/leaselock/leaselock"
)

// gather returns each series as "name label-values", without the prefix. A histogram gives its sum.
func gather(t *testing.T, g prometheus.Gatherer) map[string]float64 {
	t.Helper()
	families, err := g.Gather()
	must(t, err)
	series := map[string]float64{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			name, ours := strings.CutPrefix(family.GetName(), "leaselock_")
			for _, label := range m.GetLabel() {
				name += " " + label.GetValue()
			}
			if ours {
				series[name] = m.GetCounter().GetValue() + m.GetGauge().GetValue() + m.GetHistogram().GetSampleSum()
			}
		}
	}
	return series
}

func TestMetricsOfTwoClientsOnOneRegistry(t *testing.T) {
	onFakes(t, func(e *env) {
		registry := prometheus.NewPedanticRegistry()
		expect := func(want map[string]float64) {
			e.Helper()
			got := gather(e.T, registry)
			for name, value := range want {
				equal(e.T, name, got[name], value)
			}
		}
		a, b := e.peer("a", leaselock.WithMetrics(registry)), e.peer("b", leaselock.WithMetrics(registry))
		l := a.lock()
		held := e.acquire(e.Context(), l)
		must(e.T, l.Release(e.acquire(held, l)))
		e.busy(b.lock(), "a")
		_, err := b.lock().Acquire(e.within(time.Second))
		wantErr(e.T, err, context.DeadlineExceeded)
		next := e.start(e.Context(), b.lock(leaselock.WithMaxHold(time.Second)))
		time.Sleep(2 * time.Second)
		expect(map[string]float64{"locks_held": 1, "waiters": 1, "longest_hold_seconds": 3})

		must(e.T, l.Release(held))
		e.lost(e.granted(next))
		e.acquire(e.Context(), a.lockOn("other"))
		wantErr(e.T, b.lock().Release(next.held), leaselock.ErrLost)
		a.claim("a", anHour)
		a.claim("a", anHour)
		wantHeld(e.T, b.tryClaim("b", anHour), "a")
		expect(map[string]float64{
			"locks_held": 1, "waiters": 0, "longest_hold_seconds": 0, "wait_seconds": 3, "hold_seconds": 4,
			"acquisitions_total lock acquired": 3, "acquisitions_total lock renewed": 1,
			"acquisitions_total lock held": 1, "acquisitions_total lock gave_up": 1,
			"acquisitions_total claim acquired": 1, "acquisitions_total claim renewed": 1,
			"acquisitions_total claim held": 1,
			"losses_total overdue":          1, "losses_total expired": 0,
		})
	})
}

func TestMetricsOfFailures(t *testing.T) {
	inMemory(t, func(e *env) {
		registry := prometheus.NewRegistry()
		a := e.peer("a", leaselock.WithMetrics(registry))
		l := a.lock(anHour)
		held := e.acquire(e.Context(), l)
		e.steal("thief")
		wantErr(e.T, l.Release(held), leaselock.ErrLost)

		held = e.acquire(e.Context(), a.lockOn("cut-off", leaselock.WithTTL(3*time.Second)))
		a.tap.Set(unreachable)
		e.lost(held)
		_, err := l.TryAcquire(e.Context())
		synctest.Wait()
		got := gather(e.T, registry)
		wantAPI(e.T, err, failed)
		equal(e.T, "errors", got["acquisitions_total lock error"], 1)
		equal(e.T, "holds taken", got["losses_total taken"], 1)
		equal(e.T, "holds expired", got["losses_total expired"], 1)
		above(e.T, "failed renewals", got["renewal_failures_total"], 0)
	})
}

func TestSeriesAreFixedAndDocumented(t *testing.T) {
	a := fakes["SimpleClientset"](t).peer("a", leaselock.WithMetrics(ctrlmetrics.Registry))
	before := gather(t, ctrlmetrics.Registry)
	for i := range 200 {
		must(t, leaselock.Do(t.Context(), a.lockOn("key-"+strconv.Itoa(i)), func(context.Context) error { return nil }))
	}
	equal(t, "series", len(gather(t, ctrlmetrics.Registry)), len(before))

	page, err := os.ReadFile("docs/operating.md")
	must(t, err)
	exported := map[string]bool{}
	for series := range before {
		name, _, _ := strings.Cut(series, " ")
		exported[name] = true
		equal(t, name+" is documented", strings.Contains(string(page), "`leaselock_"+name+"`"), true)
	}
	for _, mention := range regexp.MustCompile(`leaselock_(\w+)`).FindAllStringSubmatch(string(page), -1) {
		equal(t, mention[0]+" exists", exported[mention[1]], true)
	}
}

func TestAClashingRegistryIsRefused(t *testing.T) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.NewGauge(prometheus.GaugeOpts{Name: "leaselock_waiters"}))
	for _, r := range []prometheus.Registerer{registry, nil} {
		_, err := fakes["SimpleClientset"](t).connect(nil, leaselock.WithMetrics(r))
		wantAPI(t, err, isInvalid, "WithMetrics")
	}
}
