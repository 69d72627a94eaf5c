package leaselock

import (
	"cmp"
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

	"github.com/leaselock/leaselock/internal/record"
)

// An Option adjusts a constructor or a call. One that does not apply where it is given, or has a bad value,
// makes that call fail with [ErrInvalid]. Options given to a [Client] are defaults for all that it does,
// except that a Claim must state its own TTL. Where an option applies to Locks, that means NewLock, NewSemaphore
// and NewReadLock.
type Option func(*settings) error

// WithNamespace sets the namespace for keys that name none. The default is the pod's own.
//
// It applies to a Client, Locks, Claim, Extend, Unclaim, Inspect and NewRegistry.
func WithNamespace(namespace string) Option {
	return option("WithNamespace", atAnyKey, func(s *settings) string {
		s.namespace = namespace
		return checkNamespace(namespace)
	})
}

// WithIdentity sets the name under which a [Lock] is seen to hold and to wait. The default is the host's
// name. It need not be unique: each acquisition adds a random part.
//
// It applies to a Client and Locks.
func WithIdentity(identity string) Option {
	return option("WithIdentity", atClient|atLocks, func(s *settings) string {
		s.identity = identity
		return checkText("the identity", identity, maxIdentity)
	})
}

// WithLogger sets the logger to use when the context carries none. The default writes to log/slog's.
//
// It applies to a Client, Locks, Claim, Extend, Unclaim, Inspect, ForceRelease and NewRegistry.
func WithLogger(logger logr.Logger) Option {
	return option("WithLogger", atAnyKey|atForceRelease, func(s *settings) string {
		s.logger = logger
		return ""
	})
}

// WithMetrics registers Prometheus metrics, named leaselock_*, with r, which may be controller-runtime's
// metrics.Registry. Clients that are given the same r share them.
//
// It applies to a Client.
func WithMetrics(r prometheus.Registerer) Option {
	return option("WithMetrics", atClient, func(s *settings) string {
		s.registerer = r
		if isNil(r) {
			return "the Registerer is nil: pass one, or leave the option out"
		}
		return ""
	})
}

// WithEvents has r record a Kubernetes Event on the Lease when a hold is lost, taken over from a dead holder,
// or released by force. Normal running records none.
//
// It applies to a Client and Locks.
func WithEvents(r events.EventRecorder) Option {
	return option("WithEvents", atClient|atLocks, func(s *settings) string {
		s.events = r
		if isNil(r) {
			return "the recorder is nil: pass one, such as a manager's GetEventRecorder(name), or leave the option out"
		}
		return ""
	})
}

// WithReason says why the hold is taken, in up to 256 bytes. Others see it in [Status] and [HeldError] for as
// long as that hold lasts. A Claim keeps its reason until it is given another.
//
// It applies to Locks, Claim and Extend.
func WithReason(reason string) Option {
	return option("WithReason", atLocks|atClaim|atExtend, func(s *settings) string {
		s.reason = reason
		if reason == "" {
			return ""
		}
		return checkText("the reason", reason, maxReason)
	})
}

// WithTTL sets how long a hold outlives its last renewal, and so how long a dead holder keeps a waiter out. A
// process that tries only once is refused for [WithMaxClockSkew] longer. The TTL is rounded up to whole seconds.
// A [Lock]'s default is 15 s.
//
// It applies to a Client, Locks, Claim, Extend, NewRegistry and NewLabelLease.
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
//
// It applies to a Client and Locks.
func WithAcquireTimeout(timeout time.Duration) Option {
	return option("WithAcquireTimeout", atClient|atLocks, func(s *settings) string {
		s.acquireTimeout = timeout
		return checkPositive(timeout)
	})
}

// WithMaxHold limits how long one hold is renewed, after which it gets [ErrOverdue]. By default there is
// no limit. Given to a Client it limits Claims too, even those without expiry.
//
// It applies to a Client, Locks, Claim and Extend.
func WithMaxHold(limit time.Duration) Option {
	return option("WithMaxHold", atRenewal, func(s *settings) string {
		s.maxHold = limit
		return checkPositive(limit)
	})
}

// WithRenewBelow skips the write when a holder asks again while more than threshold of its TTL remains.
// It must not exceed the TTL. [Lock.Renew] and a Lock's background renewal always write.
//
// It applies to a Client, Locks, Claim, Extend and NewLabelLease.
func WithRenewBelow(threshold time.Duration) Option {
	return option("WithRenewBelow", atRenewal|atLabelLease, func(s *settings) string {
		s.renewBelow = threshold
		return checkPositive(threshold)
	})
}

// WithMaxClockSkew sets how far clocks may disagree: a Lease whose last write is older than its TTL plus
// this allowance is taken at first sight. The default is 30 s. A very large value turns that rule off, so
// that every contender watches a dead hold for a whole TTL.
//
// It applies to a Client, Locks, Claim, Extend, Unclaim, Inspect and NewRegistry.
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
//
// It applies to a Client, Locks, Claim, Extend and NewRegistry.
func WithLabels(labels map[string]string) Option {
	labels = maps.Clone(labels)
	return option("WithLabels", atRenewal|atRegistry, func(s *settings) string {
		s.meta.Labels = record.Merge(s.meta.Labels, labels)
		return checkLabels(labels)
	})
}

// WithAnnotations adds annotations to the Lease. Those that it already has are kept. Keys under
// "leaselock/" are reserved.
//
// It applies to a Client, Locks, Claim, Extend and NewRegistry.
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
//
// It applies to a Client, Locks, Claim, Extend and NewRegistry.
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
//
// It applies to a Client, Locks, Claim, Extend and NewRegistry.
func WithOwnerReference(owner metav1.OwnerReference) Option {
	own := owner.DeepCopy()
	return option("WithOwnerReference", atRenewal|atRegistry, func(s *settings) string {
		s.meta.Owner, s.ownerNamespace = own, ""
		return checkOwner(*own)
	})
}

// WithoutKeepAlive turns off a [Lock]'s background renewal. Unless re-entry or [Lock.Renew] writes in time,
// the hold is lost min(TTL/3, 5 s) before its TTL is up.
//
// It applies to Locks.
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
//
// It applies to NewLock.
func WithSharedCount() Option {
	return option("WithSharedCount", atLock, func(s *settings) string {
		s.sharedCount = true
		return ""
	})
}

// WithAnnotationPrefix sets the prefix of the annotations in which a [Registry] keeps each name and its
// owner. The default is "leaselock/", and Korifi's is "coordination.cloudfoundry.org/".
//
// It applies to NewRegistry.
func WithAnnotationPrefix(prefix string) Option {
	return option("WithAnnotationPrefix", atRegistry, func(s *settings) string {
		s.namePrefix = strings.TrimSuffix(prefix, "/") + "/"
		return checkKey(s.namePrefix + "name")
	})
}

// WithLabelKeys sets the two labels of a [LabelLease]. The defaults are "leaselock-holder" and
// "leaselock-expiry", and Config Connector's are "cnrm-lease-holder-id" and "cnrm-lease-expiration".
//
// It applies to NewLabelLease.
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
//
// It applies to Locks, Unclaim and ForceRelease.
func WithDeleteOnRelease() Option {
	return option("WithDeleteOnRelease", atLocks|atUnclaim|atForceRelease, func(s *settings) string {
		s.deleteOnRelease = true
		return ""
	})
}
