// Times as text and as the ticks of an axis, in the browser's time zone or in UTC.

const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
const TICK_STEPS = [
  ...[10, 30],
  ...[1, 2, 5, 10, 15, 30].map((n) => n * MINUTE),
  ...[1, 2, 3, 6, 12].map((n) => n * HOUR),
  ...[1, 2, 7, 14, 28, 56, 112].map((n) => n * DAY),
];
const A_MONDAY = 4 * DAY; // weekly ticks count from here

export class TimeZone {
  constructor(isUtc) {
    this.isUtc = isUtc;
    const format = (options) => new Intl.DateTimeFormat("en-US", { timeZone: isUtc ? "UTC" : undefined, ...options });
    this.minutes = format({ hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
    this.seconds = format({ hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });
    this.days = format({ month: "short", day: "numeric" });
    this.zones = format({ timeZoneName: "short" });
  }

  name(time) {
    return this.zones.formatToParts(time * 1000).find((part) => part.type === "timeZoneName").value;
  }

  // Such as "14:02:11 UTC", with the date in front unless it is that of `now`.
  moment(time, now) {
    const date = this.#day(time) === this.#day(now) ? "" : `${this.days.format(time * 1000)}, `;
    return `${date}${this.seconds.format(time * 1000)} ${this.name(time)}`;
  }

  // Such as "Mar 1, 14:00 to 14:10 UTC".
  period(start, end) {
    const clock = end - start < 10 * MINUTE && (start % MINUTE || end % MINUTE) ? this.seconds : this.minutes;
    const dated = (time) => `${this.days.format(time * 1000)}, ${clock.format(time * 1000)}`;
    const last = this.#day(start) === this.#day(end) ? clock.format(end * 1000) : dated(end);
    const firstZone = this.name(start) === this.name(end) ? "" : ` ${this.name(start)}`;
    return `${dated(start)}${firstZone} to ${last} ${this.name(end)}`;
  }

  // At most about `count` round times. Midnight is labelled with its date.
  ticks(start, end, count) {
    const step = TICK_STEPS.find((each) => each >= (end - start) / count) ?? (end - start) / count;
    const ticks = [];
    const first = Math.floor((start + this.#offset(start) - A_MONDAY) / step) * step + A_MONDAY;
    for (let local = first; local - DAY <= end; local += step) {
      const time = local - this.#offset(local - this.#offset(local));
      if (time > end) break;
      const format = local % DAY === 0 || step > DAY ? this.days : step < MINUTE ? this.seconds : this.minutes;
      if (time >= start) ticks.push({ time, label: format.format(time * 1000) });
    }
    return ticks;
  }

  #offset(time) {
    return this.isUtc ? 0 : -MINUTE * new Date(time * 1000).getTimezoneOffset();
  }

  #day(time) {
    return Math.floor((time + this.#offset(time)) / DAY);
  }
}
