package leaselock

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/leaselock/leaselock/internal/record"
)

// The outcomes of an acquisition, and the reasons for a loss. No label names a key or a holder, so the
// number of series is fixed.
const (
	outcomeAcquired = "acquired"
	outcomeRenewed  = "renewed" // a re-entry, or a Claim by its own holder
	outcomeHeld     = "held"
	outcomeGaveUp   = "gave_up"
	outcomeError    = "error"

	reasonExpired = "expired"
	reasonTaken   = "taken"
	reasonOverdue = "overdue"
)

// metrics is one Collector, so that Clients with one Registerer find and share all of it. A nil *metrics
// records nothing.
type metrics struct {
	acquisitions, losses *prometheus.CounterVec
	renewalFailures      prometheus.Counter
	wait, hold           prometheus.Histogram
	waiters              prometheus.Gauge
	held, longestHold    prometheus.GaugeFunc

	mu    sync.Mutex
	began map[*hold]time.Time // of each hold that is not yet released
}

func newMetrics() *metrics {
	counter := func(name, help string) prometheus.CounterOpts {
		return prometheus.CounterOpts{Namespace: "leaselock", Name: name, Help: help}
	}
	gauge := func(name, help string) prometheus.GaugeOpts { return prometheus.GaugeOpts(counter(name, help)) }
	seconds := func(name, help string) prometheus.Histogram {
		return prometheus.NewHistogram(prometheus.HistogramOpts{
			Namespace: "leaselock", Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.004, 4, 10),
		})
	}
	m := &metrics{
		acquisitions:    prometheus.NewCounterVec(counter("acquisitions_total", "Calls that asked for a Lock or a Claim."), []string{"kind", "outcome"}),
		losses:          prometheus.NewCounterVec(counter("losses_total", "Holds of Locks that ended before their release."), []string{"reason"}),
		renewalFailures: prometheus.NewCounter(counter("renewal_failures_total", "Requests that failed while renewing a Lock.")),
		wait:            seconds("wait_seconds", "Time spent asking for a new hold of a Lock, whatever the outcome."),
		hold:            seconds("hold_seconds", "Time from the grant of a Lock to its last Release."),
		waiters:         prometheus.NewGauge(gauge("waiters", "Goroutines now asking for a new hold of a Lock.")),
		began:           map[*hold]time.Time{},
	}
	m.held = prometheus.NewGaugeFunc(gauge("locks_held", "Holds of Locks that are not yet released, lost ones included."), m.count)
	m.longestHold = prometheus.NewGaugeFunc(gauge("longest_hold_seconds", "Age of the oldest hold that is not yet released."), m.oldest)
	// A series that starts at zero lets an alert see its first increase.
	for _, outcome := range []string{outcomeAcquired, outcomeRenewed, outcomeHeld, outcomeGaveUp, outcomeError} {
		m.acquisitions.WithLabelValues(string(record.Lock), outcome)
		m.acquisitions.WithLabelValues(string(record.Claim), outcome)
	}
	for _, reason := range []string{reasonExpired, reasonTaken, reasonOverdue} {
		m.losses.WithLabelValues(reason)
	}
	return m
}

func registerMetrics(r prometheus.Registerer) (*metrics, error) {
	m := newMetrics()
	err := r.Register(m)
	if already := (prometheus.AlreadyRegisteredError{}); errors.As(err, &already) {
		if shared, ok := already.ExistingCollector.(*metrics); ok {
			return shared, nil
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%w: WithMetrics: use a Registerer that has no other leaselock_ metrics: %w", ErrInvalid, err)
	}
	return m, nil
}

func (m *metrics) parts() []prometheus.Collector {
	return []prometheus.Collector{m.acquisitions, m.losses, m.renewalFailures, m.wait, m.hold, m.waiters, m.held, m.longestHold}
}

func (m *metrics) Describe(ch chan<- *prometheus.Desc) {
	for _, part := range m.parts() {
		part.Describe(ch)
	}
}

func (m *metrics) Collect(ch chan<- prometheus.Metric) {
	for _, part := range m.parts() {
		part.Collect(ch)
	}
}

func (m *metrics) count() float64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return float64(len(m.began))
}

func (m *metrics) oldest() float64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	var longest time.Duration
	for _, began := range m.began {
		longest = max(longest, time.Since(began))
	}
	return longest.Seconds()
}

func (m *metrics) asked(ctx context.Context, kind record.Kind, fresh bool, err error) {
	if m == nil {
		return
	}
	outcome := outcomeError
	switch {
	case err == nil && fresh:
		outcome = outcomeAcquired
	case err == nil:
		outcome = outcomeRenewed
	case errors.Is(err, ctx.Err()):
		outcome = outcomeGaveUp
	case errors.Is(err, ErrHeld):
		outcome = outcomeHeld
	}
	m.acquisitions.WithLabelValues(string(kind), outcome).Inc()
}

// waiting counts a waiter until done is called.
func (m *metrics) waiting() (done func()) {
	if m == nil {
		return func() {}
	}
	m.waiters.Inc()
	timer := prometheus.NewTimer(m.wait)
	return func() {
		m.waiters.Dec()
		timer.ObserveDuration()
	}
}

func (m *metrics) granted(h *hold) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.began[h] = time.Now()
}

func (m *metrics) released(h *hold) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hold.Observe(time.Since(m.began[h]).Seconds())
	delete(m.began, h)
}

func (m *metrics) renewalFailed() {
	if m != nil {
		m.renewalFailures.Inc()
	}
}

func (m *metrics) lost(why error) {
	if m == nil {
		return
	}
	reason := reasonExpired
	if errors.Is(why, ErrOverdue) {
		reason = reasonOverdue
	} else if errors.Is(why, errTaken) {
		reason = reasonTaken
	}
	m.losses.WithLabelValues(reason).Inc()
}
