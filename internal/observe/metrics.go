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
	gauges               []prometheus.Collector
	waits, holds         spans
}

func newMetrics() *Metrics {
	counter := func(name, help string) prometheus.CounterOpts {
		return prometheus.CounterOpts{Namespace: "leaselock", Name: name, Help: help}
	}
	gauge := func(name, help string, value func() float64) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts(counter(name, help)), value)
	}
	seconds := func(name, help string) prometheus.Histogram {
		return prometheus.NewHistogram(prometheus.HistogramOpts{
			Namespace: "leaselock", Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.004, 4, 10),
		})
	}
	m := &Metrics{
		acquisitions: prometheus.NewCounterVec(
			counter("acquisitions_total", "Calls that asked for a Lock or a Claim."), []string{"kind", "outcome"}),
		losses: prometheus.NewCounterVec(
			counter("losses_total", "Holds of Locks that ended before their release."), []string{"reason"}),
		renewalFailures: prometheus.NewCounter(
			counter("renewal_failures_total", "Requests that failed while renewing a Lock.")),
		wait: seconds("wait_seconds",
			"Time spent asking for a Lock, or on a Waitlist, whatever the outcome."),
		hold: seconds("hold_seconds", "Time from the grant of a Lock to its last Release."),
	}
	m.gauges = []prometheus.Collector{
		gauge("waiters", "Goroutines and Waitlist requests that are now waiting.", m.waits.count),
		gauge("longest_wait_seconds", "Age of the oldest wait that is going on, Waitlists included.", m.waits.oldest),
		gauge("locks_held", "Holds of Locks that are not yet released, lost ones included.", m.holds.count),
		gauge("longest_hold_seconds", "Age of the oldest hold that is not yet released.", m.holds.oldest),
	}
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
	return append([]prometheus.Collector{m.acquisitions, m.losses, m.renewalFailures, m.wait, m.hold}, m.gauges...)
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
	return m.waits.begin(m.wait)
}

// holding counts a hold until done is called.
func (m *Metrics) holding() (done func()) {
	if m == nil {
		return func() {}
	}
	return m.holds.begin(m.hold)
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

// spans is the waits, or the holds, that are going on.
type spans struct {
	mu    sync.Mutex
	began map[*time.Time]bool
}

// begin counts a span until done is called, and then adds its length to lengths.
func (s *spans) begin(lengths prometheus.Histogram) (done func()) {
	began := time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.began == nil {
		s.began = map[*time.Time]bool{}
	}
	s.began[&began] = true
	return func() {
		lengths.Observe(time.Since(began).Seconds())
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.began, &began)
	}
}

func (s *spans) count() float64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return float64(len(s.began))
}

func (s *spans) oldest() float64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	var longest time.Duration
	for began := range s.began {
		longest = max(longest, time.Since(*began))
	}
	return longest.Seconds()
}
