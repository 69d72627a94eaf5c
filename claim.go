package leaselock

import (
	"context"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/claim"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
	"github.com/leaselock/leaselock/internal/waitlist"
)

// Claim gives the Lease to a named holder, such as a Machine, across reconciles and restarts. It takes a
// free or expired Lease, or renews the holder's own; any number of Claims need one [Client.Unclaim].
// Nothing renews it in between, so call again within [Status.RenewAfter].
//
// The call must have [WithTTL] or [WithoutExpiry]. Renewal never shortens a Claim and keeps its acquire time,
// but a Claim that has lapsed starts anew. With [WithLimit] it is a share, and the Status describes that share.
//
// Claim does not wait, but inside a [Waitlist] its request queues. It fails with a [*HeldError] if a Lock or
// another holder has the Lease. Once the Claim is older than [WithMaxHold], it fails with [ErrOverdue] and does not
// renew. With those errors the Status still describes the Lease. After any other error the Claim may have been
// stored, and repeating it is safe.
func (c *Client) Claim(ctx context.Context, key types.NamespacedName, holder string, opts ...Option) (Status, error) {
	s, err := c.claim(ctx, atClaim, key, holder, opts)
	return s, failureOn("claim", s.Key, err)
}

// Extend is [Client.Claim] for a holder that must not start anew: unless holder has the Lease, and its Claim
// has not lapsed, it fails with [ErrNotHeld].
func (c *Client) Extend(ctx context.Context, key types.NamespacedName, holder string, opts ...Option) (Status, error) {
	s, err := c.claim(ctx, atExtend, key, holder, opts)
	return s, failureOn("extend", s.Key, err)
}

func (c *Client) claim(
	ctx context.Context, at site, key types.NamespacedName, holder string, opts []Option,
) (Status, error) {
	s, key, err := c.claimSettings(at, key, holder, opts)
	if err == nil {
		s, err = s.withClaimTTL()
	}
	if err != nil {
		return unknownStatus(key), err
	}
	s.identity = holder
	req := claim.Request{
		Request: c.request(key, s), ExtendOnly: at == atExtend, RenewBelow: s.renewBelow, MaxHold: s.maxHold,
		Payload: s.payload, Object: s.holderObject,
	}
	if s.holderGone != nil {
		req.Gone = func(ctx context.Context, v txn.View, h record.Holding) (bool, error) {
			return s.holderGone(ctx, vacantStatus(v).of(v, h, s.maxHold))
		}
	}
	res, err := req.Run(ctx, retryAfter)
	req.Observer.Asked(record.Claim, outcome(ctx, res.Began, err))

	status := leaseStatus(key, res.View, s.maxHold)
	if own, ok := res.Find(record.Hold{Kind: record.Claim, Holder: holder}); ok && res.Source >= txn.Observed {
		status = vacantStatus(res.View).of(res.View, own, s.maxHold)
	}
	if err == nil {
		waitlist.VisitIn(ctx).RenewBy(status.RenewAfter)
	}
	return status, err
}

func (c *Client) claimSettings(
	at site, key types.NamespacedName, holder string, opts []Option,
) (settings, types.NamespacedName, error) {
	defaults := c.defaults
	if problem := checkText("the holder", holder, maxHolder); problem != "" {
		return defaults, key, invalid(problem)
	}
	defaults.ttl = 0 // A default would let a long Claim lapse unseen.
	return defaults.forKey(at, key, opts)
}

func (s settings) withClaimTTL() (settings, error) {
	if s.noExpiry == (s.ttl > 0) {
		return s, invalid("say how long the Claim lasts: pass one of WithTTL and WithoutExpiry in this call")
	}
	if s.noExpiry {
		s.ttl = record.MaxTTL
	}
	return s, s.checkRenewBelow()
}

// Unclaim ends holder's Claim, or its share. It returns nil if the Lease is absent or free, or has only others'
// shares. If someone else has it exclusively, Unclaim leaves it alone and returns a [*HeldError]. The holder's
// Claim has ended by then, so a finalizer must ignore [ErrHeld].
func (c *Client) Unclaim(ctx context.Context, key types.NamespacedName, holder string, opts ...Option) error {
	s, key, err := c.claimSettings(atUnclaim, key, holder, opts)
	if err != nil {
		return failureOn("unclaim", key, err)
	}
	s.identity = holder
	return failureOn("unclaim", key, claim.Unclaim(ctx, c.request(key, s)))
}

// ForceRelease ends the acquisition that seen shows, whoever holds it and however often it has been renewed
// since. If that acquisition has already ended, it returns nil and leaves any later one alone. Given one of
// [Status.Shares] it ends that share, and given their Lease, all that it shows. A registered name is only
// unlocked.
//
// The holder is not told: another can enter while it still works. A Lock's holder finds out at its next
// renewal, and a Claim's at its next Extend.
func (c *Client) ForceRelease(ctx context.Context, seen Status, opts ...Option) error {
	if seen.seen == nil {
		return failureOn("force release", seen.Key,
			invalid("the Status shows no Lease: pass one that Inspect returned"))
	}
	judged := seen.seen.lease
	s, key, err := c.defaults.forKey(atForceRelease, judged.Key, opts)
	if err != nil {
		return failureOn("force release", key, err)
	}
	return failureOn("force release", key, claim.ForceRelease(ctx, c.request(key, s), judged, seen.seen.holdings))
}
