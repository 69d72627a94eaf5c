package leaselock

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock/internal/claim"
	"github.com/leaselock/leaselock/internal/record"
)

const (
	defaultTTL  = 15 * time.Second
	defaultSkew = 30 * time.Second
)

// An Option adjusts a constructor or a call. One that does not apply where it is given, or has a bad value,
// makes that call fail with [ErrInvalid]. Options given to a [Client] are defaults for all that it does,
// except that a Claim must state its own TTL.
type Option func(*settings) error

// site is a set of the calls that options are given to.
type site uint

const (
	atClient site = 1 << iota
	atLock
	atShare
	atClaim
	atExtend
	atUnclaim
	atInspect
	atForceRelease
	atRegistry
	atLabelLease

	atLocks   = atLock | atShare
	atRenewal = atClient | atLocks | atClaim | atExtend // wherever a Lease is taken or renewed
	atAnyKey  = atRenewal | atUnclaim | atInspect | atRegistry
)

func (p site) String() string {
	var names []string
	for i, name := range []string{
		"a Client", "NewLock", "NewSemaphore or NewReadLock", "Claim", "Extend", "Unclaim", "Inspect", "ForceRelease", "NewRegistry", "NewLabelLease",
	} {
		if p&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	return strings.Join(names, ", ")
}

// settings is the sum of a Client's options and those of one call. Its maps are shared: replace, never change.
type settings struct {
	site site

	namespace  string
	identity   string
	logger     logr.Logger
	registerer prometheus.Registerer
	events     events.EventRecorder
	meta       record.Meta
	reason     string
	limit      int // record.Exclusive, unless it is a share

	ttl            time.Duration
	skew           time.Duration
	acquireTimeout time.Duration // zero for none, as are the next three
	maxHold        time.Duration
	renewBelow     time.Duration
	batch          time.Duration

	noKeepAlive     bool
	sharedCount     bool
	deleteOnRelease bool
	noExpiry        bool

	payload        record.Payload
	holderObject   *claim.HolderObject
	ownerNamespace string // of the object given to WithOwner, if that has one

	holderGone func(context.Context, Status) (bool, error)
	namePrefix string
	labelKeys  record.LabelKeys
}

// with returns s with opts applied, as given at p.
func (s settings) with(p site, opts []Option) (settings, error) {
	s.site = p
	for _, opt := range opts {
		if opt == nil {
			return s, invalid("an Option is nil: leave it out")
		}
		if err := opt(&s); err != nil {
			return s, err
		}
	}
	return s, nil
}

// maxKeep returns the lower of WithMaxHold and WithAcquireTimeout, or zero if there is neither.
func (s settings) maxKeep() time.Duration {
	if s.maxHold > 0 && s.acquireTimeout > 0 {
		return min(s.maxHold, s.acquireTimeout)
	}
	return max(s.maxHold, s.acquireTimeout)
}

// option builds an Option. apply returns what is wrong with the option's value, if anything.
func option(name string, applies site, apply func(*settings) (problem string)) Option {
	return func(s *settings) error {
		if s.site&applies == 0 {
			return invalid(fmt.Sprintf("%s does not apply to %v: give it to %v", name, s.site, applies))
		}
		if problem := apply(s); problem != "" {
			return invalid(name + ": " + problem)
		}
		return nil
	}
}

// WithNamespace sets the namespace for keys that name none. The default is the pod's own.
func WithNamespace(namespace string) Option {
	return option("WithNamespace", atAnyKey, func(s *settings) string {
		s.namespace = namespace
		return checkNamespace(namespace)
	})
}

// WithIdentity sets the name under which a [Lock] is seen to hold and to wait. The default is the host's
// name. It need not be unique: each acquisition adds a random part.
func WithIdentity(identity string) Option {
	return option("WithIdentity", atClient|atLocks, func(s *settings) string {
		s.identity = identity
		return checkText("the identity", identity, maxIdentity)
	})
}

// WithLogger sets the logger to use when the context carries none. The default writes to log/slog's.
func WithLogger(logger logr.Logger) Option {
	return option("WithLogger", atAnyKey|atForceRelease, func(s *settings) string {
		s.logger = logger
		return ""
	})
}

// WithMetrics registers Prometheus metrics, named leaselock_*, with r, which may be controller-runtime's
// metrics.Registry. Clients that are given the same r share them.
func WithMetrics(r prometheus.Registerer) Option {
	return option("WithMetrics", atClient, func(s *settings) string {
		if s.registerer = r; isNil(r) {
			return "the Registerer is nil: pass one, or leave the option out"
		}
		return ""
	})
}

// WithEvents has r record a Kubernetes Event on the Lease when a hold is lost, taken over from a dead holder,
// or released by force. Normal running records none.
func WithEvents(r events.EventRecorder) Option {
	return option("WithEvents", atClient|atLocks, func(s *settings) string {
		if s.events = r; isNil(r) {
			return "the recorder is nil: pass one, such as a manager's GetEventRecorder(name), or leave the option out"
		}
		return ""
	})
}

// WithReason says why the hold is taken, in up to 256 bytes. Others see it in [Status] and [HeldError] for as
// long as that hold lasts. A Claim keeps its reason until it is given another.
func WithReason(reason string) Option {
	return option("WithReason", atLocks|atClaim|atExtend, func(s *settings) string {
		if s.reason = reason; reason == "" {
			return ""
		}
		return checkText("the reason", reason, maxReason)
	})
}

// WithLimit makes a Claim a share, as of [Client.NewSemaphore], that is held by a name: each holder has one
// slot, however often it claims. The limit is from 1 to 64.
func WithLimit(limit int) Option {
	return option("WithLimit", atClaim|atExtend, func(s *settings) string {
		s.limit = limit
		return checkLimit(limit)
	})
}

// WithTTL sets how long a hold outlives its last renewal, and so how long a dead holder keeps others out.
// It is rounded up to whole seconds. A [Lock]'s default is 15 s.
func WithTTL(ttl time.Duration) Option {
	return option("WithTTL", atRenewal|atRegistry|atLabelLease, func(s *settings) string {
		if ttl > record.MaxTTL-time.Second {
			return fmt.Sprintf("%v is more than a Lease can store: use less than %v", ttl, record.MaxTTL)
		}
		s.ttl = record.RoundTTL(max(ttl, 0))
		return checkPositive(ttl)
	})
}

// WithAcquireTimeout limits how long [Lock.Acquire] waits. Unlike a deadline on the context, it does not
// limit the hold. By default Acquire waits until its context ends.
func WithAcquireTimeout(timeout time.Duration) Option {
	return option("WithAcquireTimeout", atClient|atLocks, func(s *settings) string {
		s.acquireTimeout = timeout
		return checkPositive(timeout)
	})
}

// WithMaxHold limits how long one hold is renewed, after which it gets [ErrOverdue]. By default there is
// no limit.
func WithMaxHold(limit time.Duration) Option {
	return option("WithMaxHold", atRenewal, func(s *settings) string {
		s.maxHold = limit
		return checkPositive(limit)
	})
}

// WithRenewBelow skips the write when a holder asks again while more than threshold of its TTL remains.
// It must not exceed the TTL. [Lock.Renew] and a Lock's background renewal always write.
func WithRenewBelow(threshold time.Duration) Option {
	return option("WithRenewBelow", atRenewal|atLabelLease, func(s *settings) string {
		s.renewBelow = threshold
		return checkPositive(threshold)
	})
}

// WithMaxClockSkew sets how far clocks may disagree: a Lease whose last write is older than its TTL plus
// this allowance is taken at first sight. The default is 30 s. A very large value turns that rule off, so
// that every contender watches a dead hold for a whole TTL.
func WithMaxClockSkew(skew time.Duration) Option {
	return option("WithMaxClockSkew", atAnyKey, func(s *settings) string {
		s.skew = skew
		if skew < 0 {
			return fmt.Sprintf("%v is negative: use zero or more", skew)
		}
		return ""
	})
}

// WithLabels adds labels to the Lease. Those that it already has are kept. Setting
// app.kubernetes.io/managed-by hides the Lease from [Client.List] and [Client.Prune].
func WithLabels(labels map[string]string) Option {
	labels = maps.Clone(labels)
	return option("WithLabels", atRenewal|atRegistry, func(s *settings) string {
		s.meta.Labels = record.Merge(s.meta.Labels, labels)
		return checkLabels(labels)
	})
}

// WithAnnotations adds annotations to the Lease. Those that it already has are kept. Keys under
// "leaselock/" are reserved.
func WithAnnotations(annotations map[string]string) Option {
	annotations = maps.Clone(annotations)
	return option("WithAnnotations", atRenewal|atRegistry, func(s *settings) string {
		s.meta.Annotations = record.Merge(s.meta.Annotations, annotations)
		return checkAnnotations(s.meta.Annotations)
	})
}

// WithOwner has the Lease deleted when obj is, by the garbage collector. Name the object that the lock guards,
// never the holder: deleting a past holder would delete its successor's Lease.
//
// obj must have a UID and a type that scheme knows, and be cluster-scoped or in the Lease's namespace.
func WithOwner(obj client.Object, scheme *runtime.Scheme) Option {
	ref, problem := identify(obj, scheme)
	return option("WithOwner", atRenewal|atRegistry, func(s *settings) string {
		s.meta.Owner = &metav1.OwnerReference{APIVersion: ref.APIVersion, Kind: ref.Kind, Name: ref.Name, UID: ref.UID}
		s.ownerNamespace = ref.Namespace
		return cmp.Or(problem, checkOwner(*s.meta.Owner))
	})
}

// WithOwnerReference is [WithOwner] for a reference that the caller has built. Prefer WithOwner: a reference does
// not say its owner's namespace, so this option cannot check it. If that is not the Lease's namespace, the garbage
// collector deletes the Lease while it is held, and a second holder enters.
func WithOwnerReference(owner metav1.OwnerReference) Option {
	own := owner.DeepCopy()
	return option("WithOwnerReference", atRenewal|atRegistry, func(s *settings) string {
		s.meta.Owner, s.ownerNamespace = own, ""
		return checkOwner(*own)
	})
}

// WithoutKeepAlive turns off a [Lock]'s background renewal. Unless re-entry or [Lock.Renew] writes in time,
// the hold is lost min(TTL/3, 5 s) before its TTL is up.
func WithoutKeepAlive() Option {
	return option("WithoutKeepAlive", atLocks, func(s *settings) string {
		s.noKeepAlive = true
		return ""
	})
}

// WithBatching makes a busy lock cheap. A [Client] that gets the Lease keeps it for up to d, which may be at most
// a third of the TTL. In that time its holds with the same options begin and end with no request, one at a time
// and in order. It lets go early after d/10 with nobody inside, or once its backlog is served if others
// wait. Each Client ahead costs a waiter at most d and one
// hold. Call [Client.Flush] before the process exits.
//
// A hold that reads its token ends the batch, and one that has not read it has none after its release. A
// force-release or a deletion is noticed only at the next write, so a hold may begin after one.
//
// It applies to NewLock, but not together with [WithoutKeepAlive].
func WithBatching(d time.Duration) Option {
	return option("WithBatching", atLock, func(s *settings) string {
		s.batch = d
		return checkPositive(d)
	})
}

// WithSharedCount makes the [Lock] value the owner of a hold, in place of a context: while it is held, every
// Acquire on it counts up and every Release counts down, from any goroutine. It then excludes other
// processes and other Lock values, but not goroutines that share this one.
func WithSharedCount() Option {
	return option("WithSharedCount", atLock, func(s *settings) string {
		s.sharedCount = true
		return ""
	})
}

// WithoutExpiry makes a Claim that lasts until it is unclaimed, force-released or taken over.
func WithoutExpiry() Option {
	return option("WithoutExpiry", atClaim|atExtend, func(s *settings) string {
		s.noExpiry = true
		return ""
	})
}

// WithTakeoverIf lets [Client.Claim] take another's live Claim if gone reports that its holder no longer
// exists. Only the very acquisition that gone was shown is replaced. gone may be called more than once, and
// should not rest on a cache. It is never asked about a [Lock]'s hold. Among shares it is asked about one
// at a time, until there is room.
func WithTakeoverIf(gone func(ctx context.Context, held Status) (bool, error)) Option {
	return option("WithTakeoverIf", atClaim, func(s *settings) string {
		if s.holderGone = gone; gone == nil {
			return "the function is nil: pass one, or leave the option out"
		}
		return ""
	})
}

// WithData stores data with a Claim, in the same write that begins or renews it. It may take up to 1 KiB as
// JSON. The Claim keeps it until it is given other data, which may be empty, and it ends with the Claim.
// [Status.Data] shows it to anyone who can read the Lease, so it is no place for a secret.
func WithData(data map[string]string) Option {
	data = maps.Clone(data)
	return option("WithData", atClaim|atExtend, func(s *settings) string {
		var size int
		s.payload, size = s.payload.WithData(data)
		return checkData(data, size)
	})
}

// WithHolderObject ties a Claim to obj, such as a Node, so that it needs no finalizer. A Claim with this option
// takes over from one whose object is gone or has another UID. An object that is only terminating keeps its Claim.
//
// No Claim begins for an object that is gone, replaced or terminating. That error matches [ErrNotHeld], and
// satisfies apierrors.IsNotFound if the object is gone. A renewal reads no object.
//
// live must read from the API server, as a manager's GetAPIReader does, and needs the verb get on the holders'
// kinds. A read that fails is an error, and never proof that an object is gone.
func WithHolderObject(obj client.Object, scheme *runtime.Scheme, live client.Reader) Option {
	ref, problem := identify(obj, scheme)
	if isNil(live) {
		problem = "the Reader is nil: pass one, such as a manager's GetAPIReader()"
	}
	return option("WithHolderObject", atClaim|atExtend, func(s *settings) string {
		s.payload = s.payload.WithObject(ref)
		s.holderObject = &claim.HolderObject{Object: ref, Live: live}
		return problem
	})
}

// WithAnnotationPrefix sets the prefix of the annotations in which a [Registry] keeps each name and its
// owner. The default is "leaselock/", and Korifi's is "coordination.cloudfoundry.org/".
func WithAnnotationPrefix(prefix string) Option {
	return option("WithAnnotationPrefix", atRegistry, func(s *settings) string {
		s.namePrefix = strings.TrimSuffix(prefix, "/") + "/"
		return checkKey(s.namePrefix + "name")
	})
}

// WithLabelKeys sets the two labels of a [LabelLease]. The defaults are "leaselock-holder" and
// "leaselock-expiry", and Config Connector's are "cnrm-lease-holder-id" and "cnrm-lease-expiration".
func WithLabelKeys(holder, expiry string) Option {
	return option("WithLabelKeys", atLabelLease, func(s *settings) string {
		s.labelKeys = record.LabelKeys{Holder: holder, Expiry: expiry}
		if holder == expiry {
			return fmt.Sprintf("both keys are %q: use two", holder)
		}
		return cmp.Or(checkKey(holder), checkKey(expiry))
	})
}

// WithDeleteOnRelease deletes the Lease once it is free, unless someone waits for it. Use it where keys
// are many and short-lived. It needs the delete verb.
func WithDeleteOnRelease() Option {
	return option("WithDeleteOnRelease", atLocks|atUnclaim|atForceRelease, func(s *settings) string {
		s.deleteOnRelease = true
		return ""
	})
}
