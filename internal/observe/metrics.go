package observe

import (
	"errors"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/leaselock/leaselock/internal/record"
)

// Outcome is how a call that asked for a Lock or a Claim ended. No label names a key or a holder, so the
// number of series is fixed.
type Outcome string

// The outcomes.
const (
	Acquired Outcome = "acquired"
	Renewed  Outcome = "renewed" // a re-entry, or a Claim by its own holder
	Held     Outcome = "held"
	GaveUp   Outcome = "gave_up"
	Failed   Outcome = "error"
)

// Loss is why a hold ended before its release.
type Loss string

// The reasons for a loss.
const (
	Expired Loss = "expired"
	Taken   Loss = "taken"
	Overdue Loss = "overdue"
)

// Metrics is one Collector, so that Clients with one Registerer find and share all of it. A nil *Metrics
// records nothing.
type Metrics struct {
	acquisitions, losses *prometheus.CounterVec
	renewalFailures      prometheus.Counter
	wait, hold           prometheus.Histogram
	waiters              prometheus.Gauge
	held, longestHold    prometheus.GaugeFunc

	mu    sync.Mutex
	began map[*time.Time]bool // of each hold that is not yet released
}

func newMetrics() *Metrics {
	counter := func(name, help string) prometheus.CounterOpts {
		return prometheus.CounterOpts{Namespace: "leaselock", Name: name, Help: help}
	}
	gauge := func(name, help string) prometheus.GaugeOpts { return prometheus.GaugeOpts(counter(name, help)) }
	seconds := func(name, help string) prometheus.Histogram {
		return prometheus.NewHistogram(prometheus.HistogramOpts{
			Namespace: "leaselock", Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.004, 4, 10),
		})
	}
	m := &Metrics{
		acquisitions:    prometheus.NewCounterVec(counter("acquisitions_total", "Calls that asked for a Lock or a Claim."), []string{"kind", "outcome"}),
		losses:          prometheus.NewCounterVec(counter("losses_total", "Holds of Locks that ended before their release."), []string{"reason"}),
		renewalFailures: prometheus.NewCounter(counter("renewal_failures_total", "Requests that failed while renewing a Lock.")),
		wait:            seconds("wait_seconds", "Time spent asking for a Lock, or on a Waitlist, whatever the outcome."),
		hold:            seconds("hold_seconds", "Time from the grant of a Lock to its last Release."),
		waiters:         prometheus.NewGauge(gauge("waiters", "Goroutines and Waitlist requests that are now waiting.")),
		began:           map[*time.Time]bool{},
	}
	m.held = prometheus.NewGaugeFunc(gauge("locks_held", "Holds of Locks that are not yet released, lost ones included."), m.count)
	m.longestHold = prometheus.NewGaugeFunc(gauge("longest_hold_seconds", "Age of the oldest hold that is not yet released."), m.oldest)
	// A series that starts at zero lets an alert see its first increase.
	for _, outcome := range []Outcome{Acquired, Renewed, Held, GaveUp, Failed} {
		m.acquisitions.WithLabelValues(string(record.Lock), string(outcome))
		m.acquisitions.WithLabelValues(string(record.Claim), string(outcome))
	}
	for _, reason := range []Loss{Expired, Taken, Overdue} {
		m.losses.WithLabelValues(string(reason))
	}
	return m
}

// Register returns the Metrics that r has, and registers them first if need be.
func Register(r prometheus.Registerer) (*Metrics, error) {
	m := newMetrics()
	err := r.Register(m)
	if already := (prometheus.AlreadyRegisteredError{}); errors.As(err, &already) {
		if shared, ok := already.ExistingCollector.(*Metrics); ok {
			return shared, nil
		}
	}
	return m, err
}

func (m *Metrics) parts() []prometheus.Collector {
	return []prometheus.Collector{m.acquisitions, m.losses, m.renewalFailures, m.wait, m.hold, m.waiters, m.held, m.longestHold}
}

// Describe implements prometheus.Collector.
func (m *Metrics) Describe(ch chan<- *prometheus.Desc) {
	for _, part := range m.parts() {
		part.Describe(ch)
	}
}

// Collect implements prometheus.Collector.
func (m *Metrics) Collect(ch chan<- prometheus.Metric) {
	for _, part := range m.parts() {
		part.Collect(ch)
	}
}

func (m *Metrics) count() float64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return float64(len(m.began))
}

func (m *Metrics) oldest() float64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	var longest time.Duration
	for began := range m.began {
		longest = max(longest, time.Since(*began))
	}
	return longest.Seconds()
}

func (m *Metrics) asked(kind record.Kind, outcome Outcome) {
	if m != nil {
		m.acquisitions.WithLabelValues(string(kind), string(outcome)).Inc()
	}
}

// waiting counts a waiter until done is called.
func (m *Metrics) waiting() (done func()) {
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

// holding counts a hold until done is called.
func (m *Metrics) holding() (done func()) {
	if m == nil {
		return func() {}
	}
	began := time.Now()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.began[&began] = true
	return func() {
		m.hold.Observe(time.Since(began).Seconds())
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.began, &began)
	}
}

func (m *Metrics) renewalFailed() {
	if m != nil {
		m.renewalFailures.Inc()
	}
}

func (m *Metrics) lost(reason Loss) {
	if m != nil {
		m.losses.WithLabelValues(string(reason)).Inc()
	}
}
